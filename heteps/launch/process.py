"""One member's process, with whatever it starts in turn."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from heteps.links.threads import spawn

_DRAIN_SECONDS = 2.0


class Process:
    """It leads a process group of its own, so Ctrl-C reaches the launcher alone."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path,
        lifeline: int,
        on_output: Callable[[str], None],
        on_error: Callable[[str], None],
    ) -> None:
        self.name = name
        self._note = folder / f"{name}.note"
        # -P keeps the working directory off the module path, as `python SCRIPT` does.
        start = [sys.executable, "-P", "-u", "-m", "heteps.cli.member", str(lifeline), str(self._note)]
        self._process = subprocess.Popen(
            [*start, *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            pass_fds=[lifeline],
            start_new_session=True,
        )
        self._readers = [
            spawn(_forward, self._process.stdout, on_output),
            spawn(_forward, self._process.stderr, on_error),
        ]

    @property
    def code(self) -> int | None:
        """The exit code, negative for a signal. None while it runs."""
        return self._process.poll()

    @property
    def note(self) -> dict[str, Any] | None:
        """The uncaught error that it ended with."""
        with suppress(OSError, ValueError):
            note: dict[str, Any] = json.loads(self._note.read_text())
            return note
        return None

    def signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def reap(self) -> None:
        """Kill what is left of its group, and pass on the rest of its output."""
        self.signal(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DRAIN_SECONDS)
        for reader in self._readers:
            reader.join(_DRAIN_SECONDS)


def _forward(pipe: IO[str], write: Callable[[str], None]) -> None:
    with pipe:
        for line in pipe:
            write(line.rstrip("\n"))
