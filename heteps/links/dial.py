"""Opening the fastest link that works."""

import logging
import socket

from heteps import settings
from heteps.address import Address
from heteps.errors import LinkError
from heteps.links.link import OPENING_SECONDS, Link, Stream
from heteps.links.rpc import GrpcStream
from heteps.links.shared_memory import Segment
from heteps.links.sockets import SocketStream
from heteps.message import Caller, Request

_log = logging.getLogger("heteps")


def grpc_link(name: str, address: Address, timeout: float) -> Link:
    """It opens at its first request, which raises LinkError if the server is absent or silent."""
    return Link("grpc", f"{name} ({address})", GrpcStream(address, timeout), timeout, greet=_greet)


def _greet(stream: Stream) -> None:
    caller = Caller()
    stream.write(caller.encode(Request({"op": "hello"})))
    caller.decode(stream)


def fastest_link(name: str, address: Address, timeout: float, segment: Segment | None, forced: str | None) -> Link:
    """Shared memory if the server can map `segment`, else the direct socket, else gRPC; or the one `forced`."""
    peer = f"{name} ({address})"
    patience = min(timeout, OPENING_SECONDS)
    first = grpc_link(name, address, patience)
    hello = first.call(Request({"op": "hello"}))
    first.patience(timeout)
    for kind in ("shm", "socket"):
        if forced not in (None, kind):
            continue
        try:
            if kind == "socket":
                connection, shared = socket.create_connection((address.host, hello["socket"]), patience), None
            elif segment and hello["shm"]:
                connection, shared = segment.offer(hello["shm"], patience), segment.bytes
            else:
                raise ConnectionError("there is no shared memory")
        except OSError as error:
            if forced:
                first.close()
                raise LinkError(
                    f"{settings.LINK}={kind}, but {peer} cannot be reached that way ({error}). "
                    f"Unset {settings.LINK} to let heteps choose."
                ) from None
            if kind == "socket":
                _log.warning("heteps: port %d of %s is closed to us; using slower gRPC.", hello["socket"], peer)
        else:
            first.close()
            return Link(kind, peer, SocketStream(connection, timeout), timeout, shared)
    return first
