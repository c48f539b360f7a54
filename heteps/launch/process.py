"""One member's process, with whatever it starts in turn."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO

import psutil

from heteps.errors import HetepsError
from heteps.launch.note import Note
from heteps.launch.outcome import Failure
from heteps.links.threads import spawn

_DRAIN_SECONDS = 2.0


class Process:
    """It leads a process group of its own, so Ctrl-C reaches the launcher alone. It inherits the open `files`."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_output: Callable[[str], None],
        on_error: Callable[[str], None],
        files: Sequence[int] = (),
    ) -> None:
        self.name = name
        try:
            with ExitStack() as stack:
                self._note = stack.enter_context(tempfile.TemporaryFile()).fileno()
                lifeline, held = os.pipe()
                stack.callback(os.close, lifeline)
                stack.callback(os.close, held)
                # -P keeps the working directory off the module path, as `python SCRIPT` does.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-m", "heteps.cli.member", str(lifeline), str(self._note), *command],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    errors="replace",
                    pass_fds=[lifeline, self._note, *files],
                    start_new_session=True,
                )
                self._open = stack.pop_all()
        except OSError as error:
            raise HetepsError(f"Cannot start {name}: {error.strerror}. Use fewer members, or raise ulimit.") from None
        self._readers = [
            spawn(_forward, self._process.stdout, on_output),
            spawn(_forward, self._process.stderr, on_error),
        ]

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def paused(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    @property
    def failure(self) -> Failure | None:
        """A script that has raised has failed, even while a thread of its own keeps it from exiting."""
        code, note = self._process.poll(), Note.read(self._note)
        return Failure(self.name, code or 1, note) if code or (note and code is None) else None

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
        self._open.close()


def _forward(pipe: IO[str], write: Callable[[str], None]) -> None:
    with pipe:
        for line in pipe:
            write(line.rstrip("\n"))
