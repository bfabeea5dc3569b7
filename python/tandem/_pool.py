"""The systems that have booted for one test, and can be restored for another."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ._errors import Ended, Error
from ._system import System, as_toml

_MOST_IDLE = 3
# Tandem writes these reports at the end of a run, so each test needs a run of its own.
_REPORTS = ("--junit", "--trace")


class Pool:
    def __init__(self) -> None:
        # Why a system could not be saved, by its key. Such a system boots anew for each test.
        self.checkpoint_errors: dict[Hashable, str] = {}
        # The one that was used last comes last.
        self._idle: list[tuple[Hashable, System]] = []
        self._in_use: dict[System, Hashable] = {}

    def take(
        self,
        file: str | os.PathLike[str] | None,
        options: Sequence[str],
        keys: Mapping[str, object],
    ) -> System:
        """A system that is ready, or one that has just begun to boot if it cannot be restored."""
        key = _key(file, options, keys)
        for entry in [it for it in self._idle if it[0] == key]:
            self._idle.remove(entry)
            if _restores(entry[1]):
                self._in_use[entry[1]] = key
                return entry[1]
            entry[1].close()
        system = System(file, options=options, **keys)
        try:
            if key not in self.checkpoint_errors and self._saves(system, key, options):
                self._in_use[system] = key
        except BaseException:
            system.close()
            raise
        return system

    def judge(self, system: System) -> None:
        """Fails the test as the end of its run would."""
        if system.verdict is None and not (system in self._in_use and _passes(system)):
            system.finish()

    def give_back(self, system: System) -> None:
        if system not in self._in_use or system.verdict is not None:
            self._in_use.pop(system, None)
            return system.close()
        self._idle.append((self._in_use.pop(system), system))
        if len(self._idle) > _MOST_IDLE:
            self._idle.pop(0)[1].close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    def _saves(self, system: System, key: Hashable, options: Sequence[str]) -> bool:
        # A judged member ends the run, and firmware alone boots as quickly as it is restored.
        if system._is_judged or any(it.startswith(_REPORTS) for it in options):
            return False
        try:
            if not [it for it in system.guests.values() if it._is_ready_linux()]:
                return False
            system.checkpoint()
        except Ended:
            return False
        except Error as error:
            self.checkpoint_errors[key] = str(error).splitlines()[0]
            return False
        return True


def _passes(system: System) -> bool:
    """A restore is refused once a guest has ended, so it also shows that none has crashed."""
    try:
        for guest in system.guests.values():
            guest.check_kernel(300)
    except Error:
        return False
    return _restores(system)


def _restores(system: System) -> bool:
    try:
        system.restore()
        for guest in system.guests.values():
            guest.resume()
    except Error:
        return False
    return True


def _key(
    file: str | os.PathLike[str] | None, options: Sequence[str], keys: Mapping[str, object]
) -> Hashable:
    """It changes with the description, the environment, and each file that the description names."""
    text, folder = as_toml(keys), Path.cwd()
    if file is not None:
        folder = Path(file).absolute().parent
        with suppress(OSError):
            text = Path(file).read_text(errors="replace")
    # A path may have spaces, or be one of several words.
    words = {*re.split(r"""["',\n]""", text), *re.split(r"""["',:\s]""", text)}
    stamps = set()
    for word in words:
        with suppress(OSError, ValueError):
            path = folder / word
            facts = path.stat()
            stamps.add((word, facts.st_ino, path.is_file() and facts.st_ctime_ns))
    variables = {it for it in os.environ.items() if it[0] != "PYTEST_CURRENT_TEST"}
    return text, folder, Path.cwd(), tuple(options), frozenset(stamps), frozenset(variables)
