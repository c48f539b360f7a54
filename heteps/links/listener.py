"""A server's end of all three links."""

import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress

from heteps.address import Address
from heteps.errors import HetepsError, ProtocolError
from heteps.links import rpc, shared_memory
from heteps.links.sockets import SocketStream, hang_up
from heteps.links.threads import spawn
from heteps.message import Answerer, Buffer, Header, Readable, Request, refusal

_HANDSHAKE_SECONDS = 10.0
_STOP_SECONDS = 5.0


class Listener:
    """Gives each request, from any link, to `handle`, on a thread that belongs to its connection.

    The address is gRPC's. The direct socket takes a second port, which the system picks and `hello` tells.
    """

    def __init__(self, address: Address, handle: Callable[[Request], Header], limit: Callable[[], int]) -> None:
        self._handle = handle
        self._limit = limit
        self._connections: set[socket.socket] = set()
        try:
            # One address, not a name: gRPC is content to bind any one of those that a name stands for.
            family, *_, (host, *_) = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM))
            socket.create_server((host, address.port), family=family).close()  # gRPC would not say why
            direct = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
            self._sockets = [direct]
            self._hello: Header = {"socket": direct.getsockname()[1], "shm": None}
            if shared_memory.AVAILABLE:
                self._hello["shm"] = f"heteps-{secrets.token_hex(16)}"
                self._sockets.append(shared_memory.listen(self._hello["shm"]))
            self._grpc, port = rpc.serve(Address(str(host), address.port), self._converse)
        except (OSError, RuntimeError) as error:
            why = str(getattr(error, "strerror", None) or "the port is taken").partition(" (while")[0]
            raise HetepsError(
                f"Cannot listen on {address}: {why}. Give --listen another address, or port 0 for any free port."
            ) from None
        self.address = Address(str(host), port)
        self._acceptors = [spawn(self._accept, listening) for listening in self._sockets]

    def close(self) -> None:
        for connection in (*self._sockets, *self._connections.copy()):
            hang_up(connection)
        self._grpc.stop(grace=0.2).wait(_STOP_SECONDS)
        for listening, acceptor in zip(self._sockets, self._acceptors, strict=True):
            listening.close()
            acceptor.join(_STOP_SECONDS)

    def _accept(self, listening: socket.socket) -> None:
        with suppress(OSError):
            while True:
                spawn(self._serve, listening.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        self._connections.add(connection)
        with suppress(OSError), connection:
            connection.settimeout(_HANDSHAKE_SECONDS)
            shared = shared_memory.accept(connection) if connection.family == socket.AF_UNIX else None
            # An idle worker is no fault. The coordinator has the deadline for a silent one.
            with closing(SocketStream(connection, timeout=None)) as stream:
                for parts in self._converse(stream, shared):
                    stream.write(parts)
        self._connections.discard(connection)

    def _converse(self, stream: Readable, shared: Buffer | None = None) -> Iterator[Sequence[memoryview]]:
        answerer = Answerer(self._limit, shared)
        while True:
            try:
                request = answerer.decode(stream)
            except EOFError:
                return
            except ProtocolError as error:  # what follows cannot be framed, so the connection ends
                yield answerer.encode(refusal(error))
                return
            yield answerer.encode(self._answer(request))

    def _answer(self, request: Request) -> Header:
        try:
            return self._hello if request.header.get("op") == "hello" else self._handle(request)
        except HetepsError as error:
            return refusal(error)
        except (LookupError, TypeError, ValueError) as error:
            return refusal(ProtocolError(f"A request is malformed: {error!r}."))
