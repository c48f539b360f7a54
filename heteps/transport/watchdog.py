"""The timers of a server's connections: timeouts for callers that stall, and keepalives for those that wait."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from heteps.protocol.codec import KEEPALIVE, Readable
from heteps.transport.clock import awake
from heteps.transport.pool import Loan
from heteps.transport.threads import spawn

HANDSHAKE_SECONDS = 10.0
STALL_SECONDS = 30.0  # for PROGRESS_BYTES of a request, or for a chunk of a reply
HOGGING_SECONDS = 5.0  # the same, while others wait for a pool in which every loan has stalled
PROGRESS_BYTES = 64 << 10
_KEEPALIVE_SECONDS = 0.45
_TICK_SECONDS = 0.25


class Duplex(Readable, Protocol):
    """A server's end of a two-way stream of bytes. Any thread may hang it up, which wakes a blocked reader."""

    def write(self, parts: Sequence[memoryview]) -> None: ...
    def hang_up(self) -> None: ...


class Timer:
    """A connection's timer, which runs while the peer owes the server progress. `cut` ends the connection."""

    def __init__(self, cut: Callable[[], object]) -> None:
        self.admitted = False
        self.loan: Loan | None = None
        self.cut = cut
        self.since: float | None = time.monotonic()

    def start(self) -> None:
        self.since = time.monotonic()

    def stop(self) -> None:
        self.since = None

    def keep_alive(self, now: float) -> None:
        """Tell the peer that its request is in hand, if that is due."""


class Watched(Timer):
    """A stream with its timer. From a request's first byte until its reply, the caller is sent keepalives."""

    def __init__(self, stream: Duplex, count: Callable[[int], object]) -> None:
        super().__init__(stream.hang_up)
        self._stream, self._count = stream, count
        self._progress = 0  # bytes since the timer started
        self._told = 0.0  # when the caller last had a sign, or began its request
        self._in_hand = False  # the connection's own thread is off the stream, so another may write
        self._writing = threading.Lock()

    def take_in_hand(self) -> None:
        """Stop the timer while the server works on a request, or makes it wait."""
        self.since, self._in_hand = None, True

    def readinto(self, target: memoryview, /) -> int | None:
        self._take_back()
        count = self._stream.readinto(target) or 0
        self._count(count)
        self._progress, now = self._progress + count, time.monotonic()
        if self.since is None:  # a request begins: an idle connection has not stalled
            self.since, self._told, self._progress = now, now, count
        elif self._progress >= PROGRESS_BYTES:
            self.since, self._progress = now, 0
        if self.admitted and now - self._told > _KEEPALIVE_SECONDS:
            self._send_keepalive(now)
        return count

    def write(self, parts: Sequence[memoryview]) -> None:
        self._take_back()
        if self.admitted:
            self.start()
        self._stream.write(parts)

    def keep_alive(self, now: float) -> None:
        if self._in_hand and now - self._told > _KEEPALIVE_SECONDS:
            with self._writing, suppress(OSError, EOFError):
                if self._in_hand:
                    self._send_keepalive(now)

    def _take_back(self) -> None:
        if self._in_hand:
            with self._writing:
                self._in_hand = False

    def _send_keepalive(self, now: float) -> None:
        self._told = now
        self._stream.write([memoryview(KEEPALIVE)])


class Watchdog:
    """The two threads that keep all timers, since gRPC has none for one read. One of them may block in a write."""

    def __init__(self) -> None:
        self._timers: set[Timer] = set()
        self._closed = threading.Event()
        spawn(self._every_tick, cut_overdue)
        spawn(self._every_tick, _keep_alive)

    @contextmanager
    def watching(self, timer: Timer) -> Iterator[None]:
        self._timers.add(timer)
        try:
            yield
        finally:
            self._timers.discard(timer)

    def close(self) -> None:
        self._closed.set()

    def _every_tick(self, action: Callable[[set[Timer], float], None]) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            action(self._timers.copy(), time.monotonic())


def _keep_alive(timers: set[Timer], now: float) -> None:
    for timer in timers:
        timer.keep_alive(now)


def cut_overdue(timers: set[Timer], now: float) -> None:
    """Cut the callers that have stalled. One that gets little of a full link, while others progress, is no hog."""
    silences = {timer: 0.0 if (since := timer.since) is None else now - since for timer in timers}
    loans = {timer: loan for timer in timers if (loan := timer.loan)}
    moving = {loan.pool for timer, loan in loans.items() if silences[timer] <= HOGGING_SECONDS}
    for timer, silence in silences.items():
        loan, allowed = loans.get(timer), STALL_SECONDS if timer.admitted else HANDSHAKE_SECONDS
        if loan and loan.pool.waiting and loan.pool not in moving:
            allowed = HOGGING_SECONDS
        if silence > allowed and not awake.stood_still(allowed):
            timer.cut()
            if loan and loan.answered:  # gRPC does not wake a writer whose socket is full
                loan.pool.give_back(loan)
