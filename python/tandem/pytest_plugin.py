"""The `system` fixture. pytest loads this module by itself once the package is installed."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

import pytest

from ._pool import Pool
from ._system import System

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

# It is a field of each report, because only those reach the summary from a worker of pytest-xdist.
_CHECKPOINT_ERRORS = "tandem_checkpoint_errors"
_SYSTEMS = pytest.StashKey[list[System]]()
_POOL = pytest.StashKey[Pool]()
_LONGEST_LOG = 200


class StartSystem(Protocol):
    """The type of the `system` fixture. It takes what `System` takes, and `fresh`."""

    def __call__(
        self,
        file: str | os.PathLike[str] | None = None,
        *,
        options: Sequence[str] = (),
        fresh: bool = False,
        **keys: object,
    ) -> System: ...


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_POOL] = Pool()
    config.add_cleanup(config.stash[_POOL].close)


def pytest_terminal_summary(terminalreporter: "TerminalReporter") -> None:
    reports = (it for group in terminalreporter.stats.values() for it in group)
    for why in sorted({it for report in reports for it in getattr(report, _CHECKPOINT_ERRORS, ())}):
        terminalreporter.write_line(
            f"tandem: a system could not be saved, so it booted anew for each test: {_printable(why)}"
        )


@pytest.fixture
def system(request: pytest.FixtureRequest) -> Iterator[StartSystem]:
    """Starts a system from a file or from keywords. Its verdict becomes part of the test's.

    One with Linux boots once, and is restored for each test that names it, unless that says `fresh`.
    """
    pool = request.config.stash[_POOL]
    systems: list[System] = request.node.stash.setdefault(_SYSTEMS, [])
    with ExitStack() as cleanup:

        def start(
            file: str | os.PathLike[str] | None = None,
            *,
            options: Sequence[str] = (),
            fresh: bool = False,
            **keys: object,
        ) -> System:
            systems.append(
                System(file, options=options, **keys) if fresh else pool.take(file, options, keys)
            )
            cleanup.callback(pool.give_back, systems[-1])
            return systems[-1]

        cleanup.callback(systems.clear)
        yield start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    # Here a finding fails the test. In the fixture's teardown it would be an error beside a pass.
    yield
    for running in item.stash.get(_SYSTEMS, []):
        item.config.stash[_POOL].judge(running)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    setattr(report, _CHECKPOINT_ERRORS, list(item.config.stash[_POOL].checkpoint_errors.values()))
    if report.failed:
        for running in item.stash.get(_SYSTEMS, []):
            for name, text in running.logs().items():
                if lines := text.splitlines()[-_LONGEST_LOG:]:
                    report.sections.append((f"output of {name}", "\n".join(map(_printable, lines))))
    return report


def _printable(line: str) -> str:
    """A guest's control characters must not act on the terminal that shows the report."""
    return "".join(it for it in line if it.isprintable() or it == "\t")
