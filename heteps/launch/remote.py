"""A member on another machine: its process there, and the launcher's handle that polls it."""

import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from heteps.config.address import Address
from heteps.errors import HetepsError
from heteps.launch.backend import ProcessSpec, Write
from heteps.launch.failures import CrashReport, ProcessFailure
from heteps.launch.local import LocalProcess
from heteps.transport.threads import spawn

Poll = Callable[[Sequence[int]], "ProcessUpdate"]

_BATCH_SECONDS = 0.1
_MOST_LINES = 10_000  # a member that writes faster than they are fetched waits, as it would at a pipe
_REAP_SECONDS = 10.0


class ProcessUpdate(NamedTuple):
    """A process's state, and the lines that it has written since the last update."""

    pid: int
    lines: Sequence[tuple[bool, str]]  # each with whether it is of standard error
    ended: bool  # and all its output has been given
    paused: bool
    failure: ProcessFailure | None
    report: str


class PolledProcess:
    """A member's process on its own machine, whose output waits to be fetched. It dies with its parent."""

    def __init__(self, spec: ProcessSpec, variables: Mapping[str, str], listen: Address, folder: str) -> None:
        lines = self._lines = queue.Queue[tuple[bool, str]](_MOST_LINES)
        self._last: ProcessUpdate | None = None
        self.process = LocalProcess(
            spec, variables, listen, lambda line: lines.put((False, line)), lambda line: lines.put((True, line)), folder
        )

    def poll(self, signals: Sequence[int]) -> ProcessUpdate:
        """Deliver the signals, wait a moment, and return what has happened since the last poll."""
        if not self._last:
            process = self.process
            for number in signals:
                process.signal(signal.Signals(number))
            time.sleep(_BATCH_SECONDS)
            ended = process.ended
            update = ProcessUpdate(process.pid, (), False, process.paused, process.failure, process.report)
            if not ended:
                return update._replace(lines=self._fetch())
            self._last, self._reaper = update, spawn(process.reap)
        self._reaper.join(_BATCH_SECONDS)
        return self._last._replace(ended=not self._reaper.is_alive(), lines=self._fetch())

    def _fetch(self) -> list[tuple[bool, str]]:
        return [self._lines.get() for _ in range(self._lines.qsize())]


class MachineLost(Exception):
    """The error of a poll whose machine, or actor of Ray, is gone. The text names what was lost."""


class Cancelled(Exception):
    """The launcher has stopped waiting for an answer."""


class RemoteProcess:
    """A ProcessHandle that a thread keeps up to date, by polling the member's machine.

    `begin` waits for a machine, with `pending` set meanwhile, starts the member there, and returns how to poll it.
    The attributes change in one step, so that the supervisor never sees half of an update.
    """

    pid = 0
    pending = paused = ended = False
    failure: ProcessFailure | None = None
    report = ""

    def __init__(self, name: str, begin: Callable[["RemoteProcess"], Poll], on_output: Write, on_error: Write) -> None:
        self.name = name
        self._signals: deque[int] = deque()
        self._reaped = threading.Event()
        self._thread = spawn(self._follow, begin, on_output, on_error)

    def cancelled(self) -> bool:
        told = self.pending and any(number != signal.SIGCONT for number in list(self._signals))
        return told or self._reaped.is_set()

    def is_to_be_killed(self) -> bool:
        """Whether SIGKILL waits to be delivered, so that `begin` need not start the member."""
        return signal.SIGKILL in list(self._signals)

    def signal(self, number: signal.Signals) -> None:
        self._signals.append(number)

    def reap(self) -> None:
        self.signal(signal.SIGKILL)
        self._thread.join(_REAP_SECONDS)
        self._reaped.set()

    def _follow(self, begin: Callable[["RemoteProcess"], Poll], on_output: Write, on_error: Write) -> None:
        failure = None
        try:
            poll = begin(self)
            while not self.ended:
                update = poll([self._signals.popleft() for _ in range(len(self._signals))])
                for is_error, line in update.lines:
                    (on_error if is_error else on_output)(line)
                # The supervisor restarts a killed process at once, so that is hidden until it has been reaped.
                if update.ended or not (update.failure and update.failure.killed):
                    vars(self).update(update._asdict())
            return
        except MachineLost as lost:
            failure = self.failure or ProcessFailure(self.name, -signal.SIGKILL, None, str(lost))
        except Cancelled:
            pass
        except Exception as error:  # the launcher must hear of it, or it would wait for this member for ever
            advice = f"{self.name} could not be run. Is the same heteps installed on every node? It says: {error}"
            crash = CrashReport.of(error if isinstance(error, HetepsError) else HetepsError(advice))
            failure = ProcessFailure(self.name, 1, crash)
        vars(self).update(ended=True, paused=False, failure=failure, pending=False)
