"""A connection to the control socket: one JSON object a line, each way."""

import json
import math
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._errors import Ended, Error, Finding, TimedOut

DEFAULT_TIMEOUT = 60.0

# How many seconds an answer may take beyond what its request waits for.
_ANSWER_MARGIN = 60.0
_LONGEST_TIMEOUT = 365 * 86400.0
_ERRORS: dict[str | None, type[Error]] = {"timed_out": TimedOut, "ended": Ended, "finding": Finding}


def is_listening(path: Path) -> bool:
    """A socket's file appears a moment before it takes connections, so only a call can tell."""
    with socket.socket(socket.AF_UNIX) as caller:
        return caller.connect_ex(str(path)) == 0


class Connection:
    """`why_ended` tells why the run has ended, once the socket is gone."""

    def __init__(self, path: Path, why_ended: Callable[[], str]) -> None:
        self._why_ended = why_ended
        self._unanswered: str | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(str(path))
        except (FileNotFoundError, ConnectionError):
            self._socket.close()
            raise Ended(why_ended()) from None
        self._answers = self._socket.makefile("rb")

    def ask(self, command: str, timeout: float = 0.0, **fields: object) -> dict[str, Any]:
        if self._unanswered is not None:
            raise Ended(f"this connection was closed when {self._unanswered!r} got no answer")
        timeout = min(max(timeout, 0.0), _LONGEST_TIMEOUT)
        request = {"command": command, "timeout_ms": math.ceil(timeout * 1000), **fields}
        self._socket.settimeout(timeout + _ANSWER_MARGIN)
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            line = self._answers.readline()
        except ConnectionError:
            line = b""
        except TimeoutError:
            # A late answer would be taken for that of the next request.
            self._unanswered = command
            self.close()
            raise TimedOut(f"Tandem gave no answer to {command!r}") from None
        if not line.endswith(b"\n"):
            raise Ended(self._why_ended())
        answer: dict[str, Any] = json.loads(line)
        if not answer["ok"]:
            raise _ERRORS.get(answer.get("kind"), Error)(answer["error"])
        return answer

    def hang_up(self) -> None:
        """Closes it, and returns when Tandem has taken its peer off the link."""
        with suppress(OSError, ValueError):
            self._socket.settimeout(_ANSWER_MARGIN)
            self._socket.shutdown(socket.SHUT_WR)
            self._answers.read()
        self.close()

    def close(self) -> None:
        self._answers.close()
        self._socket.close()
