"""A server's end of one authenticated connection: reading each request, having it answered, and writing the reply."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from heteps.config import settings
from heteps.errors import HetepsError
from heteps.protocol.bounds import SMALL_BYTES
from heteps.protocol.codec import CHUNK_BYTES, PROCEED, ServerCodec, chunks
from heteps.protocol.memory import Buffer, allocate
from heteps.protocol.messages.base import Failure, Message, Request
from heteps.protocol.messages.shards import Fetch, FetchCheckpoint, Replicate
from heteps.transport.congestion import SLOW_WRITE_SECONDS
from heteps.transport.pool import Pool
from heteps.transport.runner import Handler
from heteps.transport.watchdog import Watched

BETWEEN_SERVERS = (Replicate, Fetch, FetchCheckpoint)
_SLOW_BYTES = 128 << 10  # written at once on a slow link, so that a reply can soon give way
_TRICKLE_BYTES = 4 << 10
_TRICKLE_SECONDS = 0.1


class Gate:
    """The rule for when a large push may send its buffers. This one lets all in, and a server has its own."""

    def is_open(self, header: Request[Any]) -> bool:
        return True

    def wait(self, header: Request[Any]) -> Failure | None:
        """Block until the gate has been open for this push, or return its refusal."""
        return None


class Precedence:
    """The right of way of a shard that is moving. All pushes wait for that, so other replies only trickle meanwhile."""

    def __init__(self) -> None:
        self._sending: set[int] = set()
        self._ended = -math.inf

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._sending.add(threading.get_ident())
        try:
            yield
        finally:
            self._sending.discard(threading.get_ident())
            self._ended = time.monotonic()

    @property
    def applies(self) -> bool:
        """Also just after a chunk, which may still be in the socket's buffer, with the next one to come."""
        return bool(self._sending) or time.monotonic() - self._ended < 0.5


@dataclass
class Service:
    """What all of a listener's connections share."""

    handle: Handler
    limit: Callable[[], int]
    gate: Gate
    for_workers: Pool
    # It never makes a request wait. A push that holds memory here may be waiting for its backup on another server,
    # whose pushes are waiting for theirs here.
    for_servers: Pool
    uploads: dict["ServerConnection", Request[Any]] = field(default_factory=dict)  # the pushes that the gate has let in
    precedence: Precedence = field(default_factory=Precedence)


class ServerConnection:
    """The server's end of one authenticated connection. `caller` is the instance id in its last request.

    `keeps_last` says that the stream holds on to the last thing written, as gRPC does until the next reply.
    """

    def __init__(self, service: Service, stream: Watched, shared: Buffer | None, *, keeps_last: bool) -> None:
        self._service, self._keeps_last = service, keeps_last
        self._stream = stream
        self._codec = ServerCodec(service.limit, shared, self._allocate)
        self._own = allocate(0)
        self._slow = False
        self.caller = ""

    def serve(self) -> None:
        """Answer requests until one cannot be framed. It raises EOFError when the caller has gone."""
        try:
            while True:
                self._stream.stop()
                self._exchange()
                self._give_back()
        except HetepsError as error:
            self._give_back()
            self._stream.write(self._codec.encode(Failure.of(error)))
        finally:
            self._give_back()

    def _exchange(self) -> None:
        header, waits = self._codec.decode_header(self._stream)
        self.caller = header.context.instance_id
        self._stream.take_in_hand()
        request = self._admit(header) if waits else self._codec.allocate(header)
        if isinstance(request, Failure):
            self._stream.write(self._codec.encode(request))
            return
        self._stream.start()
        self._codec.receive(self._stream)
        self._stream.take_in_hand()
        reply = self._service.handle(request)
        if self._stream.loan:
            self._stream.loan.answered = True
            self._service.uploads.pop(self, None)
        self._reply(header.message, self._codec.encode(reply))

    def _admit(self, header: Request[Any]) -> Request[Any] | Failure:
        """A push that is held takes no memory, since those that must finish first may need that."""
        gate = self._service.gate
        while not (refusal := gate.wait(header)):
            request = self._codec.allocate(header)
            if gate.is_open(header):
                self._service.uploads[self] = header
                self._stream.write([memoryview(PROCEED)])
                return request
            self._give_back()
        return refusal

    def _reply(self, message: object, parts: Sequence[memoryview]) -> None:
        if len(parts) == 1 and len(parts[0]) <= SMALL_BYTES:
            self._stream.write(parts)
            return
        precedence, moves = self._service.precedence, isinstance(message, Fetch) and message.snapshot is None
        with precedence.taken() if moves else nullcontext():
            for chunk in _ending_small(parts) if self._keeps_last else [list(parts)]:
                while chunk:
                    trickles = precedence.applies and not moves
                    size = _TRICKLE_BYTES if trickles else _SLOW_BYTES if self._slow else CHUNK_BYTES
                    started = time.monotonic()
                    self._stream.write(_take(chunk, size))
                    self._slow = self._slow or time.monotonic() - started > SLOW_WRITE_SECONDS
                    if trickles:
                        time.sleep(_TRICKLE_SECONDS)

    def _allocate(self, message: Message[Any], size: int) -> Buffer:
        if size <= SMALL_BYTES:
            if size > self._own.size:
                self._own = allocate(size)
            return self._own
        pool = self._service.for_servers if isinstance(message, BETWEEN_SERVERS) else self._service.for_workers
        loan = self._stream.loan = pool.borrow(size, settings.DEFAULT_TIMEOUT)
        return loan.block

    def _give_back(self) -> None:
        loan, self._stream.loan = self._stream.loan, None
        if loan:
            self._service.uploads.pop(self, None)
            loan.pool.give_back(loan)


def _take(parts: list[memoryview], size: int) -> list[memoryview]:
    """Remove so many bytes from the front of `parts`, or all that there are, and return them."""
    taken = []
    while parts and size:
        first = parts.pop(0)
        taken.append(first[:size])
        parts[:0] = [first[size:]] if len(first) > size else []
        size -= len(taken[-1])
    return taken


def _ending_small(parts: Sequence[memoryview]) -> list[list[memoryview]]:
    """The chunks of a reply, of which the last is small."""
    cut = list(chunks(parts))
    if sum(map(len, cut[-1])) > SMALL_BYTES:
        last = cut[-1].pop()
        cut[-1].append(last[:-1])
        cut.append([last[-1:]])
    return cut
