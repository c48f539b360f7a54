"""Child processes that never outlive the benchmark."""

import contextlib
import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.speed.errors import BenchmarkError

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 10
_STARTUP_SECONDS = 240


@dataclass
class Child:
    """A Python process, its log, and the descendants that it has been seen to start."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path
    descendants: set[psutil.Process] = field(default_factory=set)

    def failure(self, what: str) -> BenchmarkError:
        return failure(self.name, what, self.log)

    def note_descendants(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.descendants.update(psutil.Process(self.process.pid).children(recursive=True))

    def stop(self) -> None:
        """Let the process clean up, then kill whatever is left, even if Ctrl-C comes again."""
        try:
            self.note_descendants()
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_GRACE_SECONDS)
        finally:
            self.process.kill()
            for descendant in self.descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    descendant.kill()
            self.process.wait(_GRACE_SECONDS)


@contextlib.contextmanager
def python(
    name: str,
    arguments: Sequence[str],
    env: Mapping[str, str],
    log: Path,
    folder: Path | None = None,
    inside: Sequence[str] = (),
) -> Iterator[Child]:
    """Run this interpreter with `arguments` for the length of the block, under the command `inside` if any."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*inside, sys.executable, *arguments],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
    child = Child(name, process, log)
    try:
        yield child
    finally:
        child.stop()


def wait(chief: Child, seconds: float, others: Sequence[Child] = ()) -> None:
    """Wait for `chief`, which measures for about `seconds`, to succeed, while `others` keep running."""
    deadline = time.monotonic() + limit(seconds)
    while chief.process.poll() is None:
        chief.note_descendants()
        for other in others:
            if other.process.poll() is not None:
                raise other.failure(f"ended early, with status {other.process.returncode}")
        if time.monotonic() > deadline:
            raise chief.failure(f"has not finished in {limit(seconds):.0f} s")
        time.sleep(0.5)
    if chief.process.returncode != 0:
        raise chief.failure(f"ended with status {chief.process.returncode}")


def limit(seconds: float) -> float:
    """How long a process may take that measures for about `seconds`."""
    return _STARTUP_SECONDS + 4 * seconds


def peak_memory(pid: int) -> int:
    """The most bytes that the process has had resident."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def failure(name: str, what: str, log: Path) -> BenchmarkError:
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
    return BenchmarkError(f"{name} {what}. Its last output:\n{tail}")


def end_with_parent() -> None:
    """Cover the one ending that runs no `finally`: the benchmark is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
