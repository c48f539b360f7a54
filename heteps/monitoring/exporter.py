"""The HTTP server behind `--metrics`.

Scrapers are not authenticated, so their number and their time are limited, and they never hold up the job. The server
that prometheus_client brings limits neither, so only its request handler is used.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from heteps.config.address import Address
from heteps.errors import HetepsError
from heteps.protocol.status import Status
from heteps.transport.sockets import hang_up
from heteps.transport.threads import spawn
from heteps.transport.watchdog import Timer, Watchdog

Source = Callable[[], Status | None]

MOST_READERS = 16
FRESH_SECONDS = 1.0  # readers within it share one status
_RETRY_SECONDS = 0.1


class Exporter:
    """A Prometheus endpoint. It binds its port at once, so that a wrong one is found before the job starts."""

    def __init__(self, address: str | None) -> None:
        self._socket: socket.socket | None = None
        if address is None:
            return
        try:
            wanted = Address.parse(address)
            family, *_, (host, *_) = min(socket.getaddrinfo(*wanted, type=socket.SOCK_STREAM))
            self._socket = socket.create_server((host, wanted.port), family=family)
        except HetepsError as error:
            raise HetepsError(f"--metrics: {error}") from None
        except (OSError, UnicodeError) as error:
            why = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise HetepsError(
                f"Cannot serve metrics on {wanted}: {why}. Give --metrics another address, or 0 for any free port."
            ) from None
        self._closed, self._room = threading.Event(), threading.Semaphore(MOST_READERS)

    @contextmanager
    def serving(self, source: Source, say: Callable[[str], object]) -> Iterator[None]:
        """Serve the metrics of the status that `source` gives. With no address this does nothing."""
        with ExitStack() as stack:
            if listening := self._socket:
                stack.enter_context(listening)
                watchdog = stack.enter_context(closing(Watchdog()))
                stack.callback(hang_up, listening)
                stack.callback(self._closed.set)
                spawn(self._accept, listening, watchdog, _handler(_cached(source)))
                say(f"Metrics at http://{Address(*listening.getsockname()[:2])}/metrics")
            yield

    def _accept(self, listening: socket.socket, watchdog: Watchdog, handler: Any) -> None:
        while not self._closed.is_set():
            try:
                spawn(self._answer, listening.accept()[0], watchdog, handler)
            except (OSError, RuntimeError):  # closed; or out of files or threads, which passes
                self._closed.wait(_RETRY_SECONDS)

    def _answer(self, connection: socket.socket, watchdog: Watchdog, handler: Any) -> None:
        """A scraper gets the time limit of a handshake, for its whole request and the reply."""
        with connection:
            if self._room.acquire(blocking=False):
                try:
                    with suppress(OSError, ValueError), watchdog.watching(Timer(lambda: hang_up(connection))):
                        handler(connection, ("", 0), None)
                finally:
                    self._room.release()


def _handler(source: Source) -> Any:
    # Loaded only when asked for: they would slow every start.
    from prometheus_client import CollectorRegistry, MetricsHandler

    from heteps.monitoring.prometheus import Collector

    registry = CollectorRegistry()
    registry.register(Collector(source))
    return MetricsHandler.factory(registry)


def _cached(source: Source) -> Source:
    lock, until, status = threading.Lock(), 0.0, None

    def cached() -> Status | None:
        nonlocal until, status
        with lock:
            if time.monotonic() >= until:
                status, until = source(), time.monotonic() + FRESH_SECONDS
            return status

    return cached
