"""A link: requests and their answers over any stream of bytes."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

from heteps.errors import LinkError
from heteps.protocol.codec import ClientCodec, Readable
from heteps.protocol.memory import Buffer
from heteps.protocol.messages.base import Message, Request, accepted

T = TypeVar("T")

OPENING_SECONDS = 10.0


class Stream(Readable, Protocol):
    """A two-way stream of bytes: a socket, or a call of gRPC."""

    def write(self, parts: Sequence[memoryview]) -> None: ...
    def set_timeout(self, seconds: float) -> None: ...
    def close(self) -> None: ...


class Link:
    """A connection to one server, which carries one request at a time.

    After any failure it stays closed, so a late reply is never taken for a new one.
    `greet` runs before the first request, and has at most OPENING_SECONDS, so that a silent peer is soon known.
    """

    def __init__(
        self,
        kind: str,
        peer: str,
        stream: Stream,
        timeout: float,
        shared: Buffer | None = None,
        greet: Callable[[Stream], object] | None = None,
    ) -> None:
        self.kind = kind
        self._peer = peer
        self._stream = stream
        self._timeout = timeout
        self._codec = ClientCodec(shared)
        self._greet = greet
        self._refusal: Any = None  # of a request whose buffers were not sent

    def set_timeout(self, seconds: float) -> None:
        """Set how long the following calls may go without a byte moving."""
        if seconds != self._timeout:
            self._timeout = seconds
            self._stream.set_timeout(seconds)

    def send(self, request: Request[Any]) -> None:
        if self._greet:
            self._open(self._greet)
        try:
            parts = self._codec.encode(request, may_wait=True)
            if self._codec.waits:
                self._stream.write([parts.pop(0)])
                self._refusal = self._codec.admission(self._stream)
            if self._refusal is None:
                self._stream.write(parts)
        except BaseException as error:
            self._abandon(error)

    def receive(self) -> Any:
        if (refusal := self._refusal) is not None:
            self._refusal = None
            return refusal
        try:
            return self._codec.decode(self._stream)
        except BaseException as error:
            self._abandon(error)

    def call(self, request: Request[Message[T]]) -> T:
        self.send(request)
        reply: T = accepted(self.receive())
        return reply

    def close(self) -> None:
        """Any thread may call this, and again. One that is blocked in the link wakes with LinkError."""
        self._stream.close()

    def _open(self, greet: Callable[[Stream], object]) -> None:
        self._greet, timeout = None, self._timeout
        self.set_timeout(min(timeout, OPENING_SECONDS))
        try:
            greet(self._stream)
        except BaseException as error:
            self._abandon(error)
        self.set_timeout(timeout)

    def _abandon(self, error: BaseException) -> NoReturn:
        self.close()
        if isinstance(error, TimeoutError):
            raise silence(self._peer, self._timeout) from None
        if isinstance(error, OSError | EOFError):
            raise LinkError(f"{self._peer} cannot be reached: {error}. Check that it is running.") from None
        raise error


def silence(peer: str, seconds: float) -> LinkError:
    return LinkError(
        f"{peer} has not answered for {seconds:g} s. Check that it is running, or raise --timeout (HETEPS_TIMEOUT)."
    )
