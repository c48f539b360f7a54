"""A server's traffic and load. Whoever runs the server says what is arriving, and what it has in hand."""

import threading
from collections.abc import Callable
from typing import Any

from heteps.protocol.effects import Now
from heteps.protocol.messages.base import Request


class LoadMeter:
    """The counters of a server's traffic and busy time. Only requests with buffers count. Any thread may call it."""

    def __init__(self, now: Now) -> None:
        self._now, self._lock = now, threading.Lock()
        self._in_hand, self._since = 0, now()
        self._received = self._sent = 0
        self._busy = self._queued = 0.0  # seconds with any request in hand, and their sum over the requests
        # The first request of a kind may compile a kernel. Workers leave that time out, and so must the load.
        self._kinds: set[type] = set()
        self._firsts: set[int] = set()
        self.arrived: Callable[[], float] = lambda: 0.0  # the bytes received so far, with those of unfinished requests
        self.uploads: Callable[[], list[Request[Any]]] = list  # the headers of the large pushes that are arriving

    def begin(self, request: Request[Any]) -> None:
        """A request has fully arrived, and now waits its turn or is applied."""
        if request.buffers or request.into:
            received, sent = request.sizes()
            with self._lock:
                self._advance(1)
                if (kind := type(request.message)) not in self._kinds:
                    self._kinds.add(kind)
                    self._firsts.add(id(request))
                self._received += received
                self._sent += sent

    def end(self, request: Request[Any]) -> None:
        if request.buffers or request.into:
            with self._lock:
                self._advance(-1)
                self._firsts.discard(id(request))

    def reading(self) -> dict[str, float]:
        """Sums that only grow, and the time `at` which they held."""
        with self._lock:
            self._advance(0)
            traffic = {"received": self._received, "sent": self._sent}
            return {"at": self._since, "busy": self._busy, "queued": self._queued, **traffic}

    def _advance(self, change: int) -> None:
        now = self._now()
        if self._in_hand and not self._firsts:
            self._busy += now - self._since
            self._queued += (now - self._since) * self._in_hand
        self._in_hand, self._since = self._in_hand + change, now
