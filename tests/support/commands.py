"""Real processes for tests, checks and benchmarks: started in one folder, watched by polling, never left behind."""

import ctypes
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tests.support.errors import HarnessError

T = TypeVar("T")

ROOT = Path(__file__).absolute().parents[2]
DEADLINE = 90.0  # far above what anything takes, and far below the 300 s at which heteps gives up by itself
TRAIN = str(Path(__file__).with_name("train.py"))
_MARK = "TEST_COMMANDS_MARK"
_PR_SET_PDEATHSIG = 1


def until(
    found: Callable[[], T | None], what: Callable[[], str] = str, seconds: float | None = None, every: float = 0.02
) -> T:
    """Poll until `found` returns something true, and return that. After `seconds`, fail and say `what()`."""
    limit = seconds or DEADLINE
    deadline = time.monotonic() + limit
    while not (value := found()):
        if time.monotonic() > deadline:
            raise HarnessError(f"Waited {limit:g} s in vain. {what()}")
        time.sleep(every)
    return value


def output_of(*command: str, env: Mapping[str, str] | None = None, seconds: float = DEADLINE) -> str:
    """Run a short command, which must succeed, and return what it prints."""
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HarnessError(f"`{' '.join(command)}` could not be run: {error}") from error
    if done.returncode:
        raise HarnessError(f"`{' '.join(command)}` failed: {(done.stdout + done.stderr).strip()}")
    return done.stdout


def python_path() -> str:
    """A PYTHONPATH with the repository's root, and then whatever this process was given."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def end_with_parent() -> None:
    """Have Linux send this process SIGTERM when its parent dies: a parent that is killed runs no `finally`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


class Command:
    """A process that was started, with the two files that hold its output."""

    def __init__(self, process: subprocess.Popen[bytes], out: Path, err: Path) -> None:
        self.process, self._out, self._err = process, out, err

    @property
    def out(self) -> str:
        return self._out.read_text(errors="replace")

    @property
    def err(self) -> str:
        return self._err.read_text(errors="replace")

    @property
    def output(self) -> str:
        return self.out + self.err

    @property
    def address(self) -> str:
        """The address that `heteps server` or `heteps run` prints."""
        return self.expect(r"(?:listening on|Job \S+ at) (\S+:\d+)\W")[1]

    def until(self, found: Callable[[], T | None], what: str, seconds: float | None = None, every: float = 0.02) -> T:
        """Poll as `until` does, but fail at once if the process ends first."""

        def found_in_time() -> T | None:
            ended = self.process.poll() is not None
            if not (value := found()) and ended:
                raise HarnessError(f"It ended without {what}. {self}")
            return value

        return until(found_in_time, lambda: f"Wanted {what}. {self}", seconds, every)

    def expect(self, pattern: str) -> re.Match[str]:
        """Wait for its output to match."""
        return self.until(lambda: re.search(pattern, self.output), repr(pattern))

    def wait(self, seconds: float | None = None) -> int:
        """Wait for its end, and return its exit code."""
        try:
            return self.process.wait(seconds or DEADLINE)
        except subprocess.TimeoutExpired as error:
            raise HarnessError(f"It has not ended in {error.timeout:g} s. {self}") from None

    def succeed(self, seconds: float | None = None) -> None:
        if code := self.wait(seconds):
            raise HarnessError(f"It ended with status {code}. {self}")

    def __repr__(self) -> str:
        return f"{self.process.args!r}\nstdout:\n{self.out[-8000:]}\nstderr:\n{self.err[-8000:]}"


class Commands:
    """A set of processes that run in one folder, and are killed together.

    All that they start, at any depth, inherits a mark in its environment, by which it is found again. If they are
    `tied`, they also end when the thread that started them does, even if that is killed.
    """

    def __init__(self, folder: Path, *, tied: bool = False) -> None:
        self.folder = folder
        self.started: list[Command] = []
        self._tied = tied
        self._temporary = folder / "temporary"
        self._temporary.mkdir()
        self._mark = secrets.token_hex(16)

    def heteps(self, *arguments: str, **options: Any) -> Command:
        return self.python("-P", "-m", "heteps", *arguments, **options)

    def python(self, *arguments: str, **options: Any) -> Command:
        return self.start(sys.executable, *arguments, **options)

    def start(
        self, *command: str, env: Mapping[str, str] | None = None, inside: Sequence[str] = (), **streams: Any
    ) -> Command:
        """`env` adds to this process's variables, and `inside` is a `Machine`'s prefix for running there."""
        inherited = {k: v for k, v in os.environ.items() if not k.endswith("_THREADS") and k != "PYTHONUNBUFFERED"}
        out, err = (self.folder / f"{len(self.started)}.{stream}" for stream in ("out", "err"))
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                [*inside, *command],
                cwd=self.folder,
                env={**inherited, "TMPDIR": str(self._temporary), **(env or {}), _MARK: self._mark},
                start_new_session=True,
                preexec_fn=end_with_parent if self._tied else None,
                **{"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **streams},
            )
        self.started.append(Command(process, out, err))
        return self.started[-1]

    def write(self, name: str, text: str) -> str:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)
        return name

    def running(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def assert_nothing_left(self) -> None:
        """Ports and anonymous shared memory go with the processes that hold them."""
        until(lambda: not self.running(), lambda: f"Still running: {self.running()}")
        assert not list(self._temporary.iterdir())
        assert not list(Path("/dev/shm").glob("*heteps*"))

    def kill(self) -> None:
        for process in self.running():
            with suppress(psutil.Error):
                process.kill()
        for command in self.started:
            command.process.kill()  # a program may have cleared its environment
            command.wait()


@contextmanager
def temporary_commands() -> Iterator[Commands]:
    """Tied commands in a folder of their own. Neither they nor the folder outlive the block."""
    with tempfile.TemporaryDirectory(prefix="heteps-", ignore_cleanup_errors=True) as folder:
        commands = Commands(Path(folder), tied=True)
        try:
            yield commands
        finally:
            commands.kill()
