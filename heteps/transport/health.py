"""The standard gRPC health service. It needs no token, so its callers are limited in number and in time.

The package's own servicer would let a watcher stay for ever, and keeps each name that it is asked about.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from grpc import ServicerContext, StatusCode

from heteps.transport.rpc import Method
from heteps.transport.watchdog import Timer, Watchdog

SERVICE = "grpc.health.v1.Health"
MOST_CALLS = 256  # of each method. The limit is their own, so probes and members never crowd each other out
_POLL_SECONDS = 0.25


def methods(closed: threading.Event, watchdog: Watchdog) -> dict[str, Method]:
    """The service's methods, by name. The server, which has the empty name, is SERVING until `closed` is set."""
    return {
        name: partial(_limited, threading.Semaphore(MOST_CALLS), watchdog, partial(answer, closed))
        for name, answer in (("Check", _check), ("Watch", _watch))
    }


def _limited(
    capacity: threading.Semaphore,
    watchdog: Watchdog,
    answer: Callable[[bool, ServicerContext], Iterator[str]],
    requests: Iterator[bytes],
    call: ServicerContext,
) -> Iterator[bytes]:
    """Serve one call, for at most the time of a handshake. By the standard, a watcher that is cut off calls again."""
    if not capacity.acquire(blocking=False):
        call.set_code(StatusCode.RESOURCE_EXHAUSTED)
        return
    try:
        with watchdog.watching(Timer(call.cancel)):
            # Loaded at the first probe: it would slow every start.
            from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

            service = None
            with suppress(Exception):  # no request, or one that protobuf cannot read
                service = HealthCheckRequest.FromString(next(requests)).service
            if service is None:
                call.set_code(StatusCode.INVALID_ARGUMENT)
                return
            for status in answer(not service, call):
                yield HealthCheckResponse(status=status).SerializeToString()
    finally:
        capacity.release()


def _check(closed: threading.Event, known: bool, call: ServicerContext) -> Iterator[str]:
    if known:
        yield "NOT_SERVING" if closed.is_set() else "SERVING"
    else:
        call.set_code(StatusCode.NOT_FOUND)


def _watch(closed: threading.Event, known: bool, call: ServicerContext) -> Iterator[str]:
    if not (known and closed.is_set()):
        yield "SERVING" if known else "SERVICE_UNKNOWN"
    while call.is_active() and not closed.wait(_POLL_SECONDS):
        pass
    if known and closed.is_set():
        yield "NOT_SERVING"
