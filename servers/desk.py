"""The coordinator's shell in a real process: it supplies the time, and blocks the threads of parked requests."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import cast

from heteps.coordinator.core import Coordinator
from heteps.links.control import Wait
from heteps.links.threads import spawn
from heteps.message import Header

_TICK_SECONDS = 0.05


class Desk:
    def __init__(self, coordinator: Coordinator, timeout: float) -> None:
        self._coordinator = coordinator
        self._timeout = timeout
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._started = time.monotonic()
        self.over = threading.Event()  # the job has ended, and its members know
        self._ticker = spawn(self._tick)

    def ask(self, header: Header) -> Header:
        ticket: Future[Header] = Future()
        with self._lock:
            _deliver(self._coordinator.handle(ticket, header, time.monotonic() - self._started))
        return ticket.result(self._timeout)

    def close(self) -> None:
        self._closed.set()
        self._ticker.join(self._timeout)

    def _tick(self) -> None:
        wait = Wait("The job", self._timeout)
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock:
                now = time.monotonic() - self._started
                _deliver(self._coordinator.tick(now))
                missing = self._coordinator.missing()
                if self._coordinator.over(now):
                    self.over.set()
            if missing:
                wait.notice(missing)


def _deliver(replies: Iterable[tuple[object, Header]]) -> None:
    for ticket, reply in replies:
        cast(Future[Header], ticket).set_result(reply)
