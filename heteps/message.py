"""The one message format of every link: a prefix, a msgpack header, then raw little-endian buffers.

A request carries buffers, and names the buffers that its reply is to fill. Both ends therefore know every
size in advance, and bytes are read straight into their destination. A buffer that lies in memory which both
ends have mapped travels as its offset.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgpack
import numpy as np
from numpy.typing import NDArray

from heteps import errors
from heteps.errors import HetepsError, ProtocolError, TooLarge
from heteps.layout import ALIGNMENT, aligned

Header = dict[str, Any]
Buffer = NDArray[np.uint8]

MAGIC = b"HTPS"
VERSION = 2
MAX_HEADER_BYTES = 16 << 20
MAX_BUFFERS = 1 << 16
TRANSFER_BYTES = 4 << 20  # the most that one read or assignment moves
PIECE_BYTES = 1 << 20  # the most that a server writes at once, and a chunk of gRPC

_PREFIX = struct.Struct("<4sHI")  # magic, version, length of the header


class Request(NamedTuple):
    header: Header
    buffers: Sequence[Buffer] = ()
    into: Sequence[Buffer] = ()  # what the reply fills, unless it is a refusal


class Readable(Protocol):
    def readinto(self, target: memoryview, /) -> int | None: ...


def allocate(size: int) -> Buffer:
    """Zeroed bytes that start on an aligned address."""
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def refusal(error: HetepsError) -> Header:
    return {"error": type(error).__name__, "message": str(error)}


def accepted(reply: Header) -> Header:
    """The reply, or the error that it carries, as the class of that name in `heteps.errors`."""
    if "error" not in reply:
        return reply
    kind = getattr(errors, str(reply["error"]), None)
    if not (isinstance(kind, type) and issubclass(kind, HetepsError)):
        kind = HetepsError
    raise kind.__new__(kind, str(reply.get("message")))  # past `__init__`, which may compose a message from parts


def pieces(parts: Sequence[memoryview]) -> Iterator[list[memoryview]]:
    """The same bytes, in groups of at most PIECE_BYTES. A part that must be cut starts a group."""
    piece: list[memoryview] = []
    size = 0
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            cut = part[start : start + PIECE_BYTES]
            if size + len(cut) > PIECE_BYTES:
                yield piece
                piece, size = [], 0
            piece.append(cut)
            size += len(cut)
    yield piece


def read_exactly(stream: Readable, size: int) -> bytearray:
    content = bytearray(size)
    _fill(stream, memoryview(content))
    return content


def _frame(content: object) -> memoryview:
    packed = msgpack.packb(content)
    _check_header(len(packed))
    return memoryview(_PREFIX.pack(MAGIC, VERSION, len(packed)) + packed)


def _check_header(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise ProtocolError(f"A header of {size:,} bytes is over the limit of {MAX_HEADER_BYTES:,}.")


def _fill(stream: Readable, target: memoryview) -> None:
    while len(target):
        count = stream.readinto(target)
        if not count:
            raise EOFError("the connection was closed")
        target = target[count:]


def _read_frame(stream: Readable) -> Any:
    magic, version, length = _PREFIX.unpack(read_exactly(stream, _PREFIX.size))
    if magic != MAGIC:
        raise ProtocolError("That is not a heteps message.")
    if version != VERSION:
        raise ProtocolError(
            f"Protocol version {version} met version {VERSION}. Install the same heteps on every member."
        )
    _check_header(length)
    packed = read_exactly(stream, length)
    try:
        return msgpack.unpackb(packed)
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"A header could not be decoded: {error}.") from None


class Caller:
    """The asking end of a connection. Each `encode` is followed by one `decode`."""

    def __init__(self, shared: Buffer | None = None) -> None:
        self._shared = range(shared.ctypes.data, shared.ctypes.data + shared.size) if shared is not None else None
        self._awaited: list[memoryview] = []

    def encode(self, request: Request) -> list[memoryview]:
        places, inline = self._locate(request.buffers)
        reply_places, self._awaited = self._locate(request.into)
        return [_frame([request.header, places, reply_places]), *inline]

    def decode(self, stream: Readable) -> Header:
        header = _read_frame(stream)
        if not isinstance(header, dict):
            raise ProtocolError("A reply is malformed: its header is not a map.")
        if "error" not in header:
            for target in self._awaited:
                _fill(stream, target)
        return header

    def _locate(self, buffers: Sequence[Buffer]) -> tuple[list[tuple[int, int | None]], list[memoryview]]:
        """Each buffer's size and offset in shared memory, and those buffers that have no such offset."""
        places: list[tuple[int, int | None]] = []
        inline = []
        for buffer in buffers:
            if self._shared and (address := buffer.ctypes.data) in self._shared and buffer.size:
                places.append((buffer.size, address - self._shared.start))
            else:
                places.append((buffer.size, None))
                inline.append(buffer.data)
        return places, inline


class Answerer:
    """The answering end of a connection. `room` lends the memory for a request, of at most `limit()` bytes."""

    def __init__(
        self,
        limit: Callable[[], int],
        shared: Buffer | None = None,
        room: Callable[[Header, int], Buffer] = lambda header, size: allocate(size),
    ) -> None:
        self._limit = limit
        self._shared = shared if shared is not None else allocate(0)
        self._room = room
        self._owed: list[memoryview] = []

    def decode(self, stream: Readable) -> Request:
        """The next request, once all of it has arrived."""
        match _read_frame(stream):
            case [dict() as header, list() as places, list() as reply_places]:
                buffers = self._resolve(header, places + reply_places)
            case [_, list(), list()]:
                raise _malformed("its header is not a map")
            case _:
                raise _malformed("it is not a header and two lists of buffers")
        given, into = buffers[: len(places)], buffers[len(places) :]
        for (_, offset), buffer in zip(places, given, strict=True):
            if offset is None:
                _fill(stream, buffer.data)
        self._owed = [b.data for (_, offset), b in zip(reply_places, into, strict=True) if offset is None]
        return Request(header, given, into)

    def encode(self, reply: Header) -> list[memoryview]:
        owed, self._owed = self._owed, []
        return [_frame(reply)] if "error" in reply else [_frame(reply), *owed]

    def _resolve(self, header: Header, places: list[Any]) -> list[Buffer]:
        if len(places) > MAX_BUFFERS:
            raise _malformed(f"its {len(places):,} buffers are over the limit of {MAX_BUFFERS:,}")
        needed = sum(map(self._inline_bytes, places))
        if needed and needed > (limit := self._limit()):
            raise TooLarge(f"A message is malformed: its {needed:,} bytes are over the limit of {limit:,}.")
        block = self._room(header, needed)
        buffers, used = [], 0
        for size, offset in places:
            if offset is None:
                buffers.append(block[used : used + size])
                used += aligned(size)
            else:
                buffers.append(self._shared[offset : offset + size])
        return buffers

    def _inline_bytes(self, place: object) -> int:
        """Check one buffer's size and offset, and say how much room it needs."""
        if not isinstance(place, list) or len(place) != 2 or type(place[0]) is not int or place[0] < 0:
            raise _malformed("a buffer has no valid size")
        size, offset = place
        if offset is None:
            return aligned(size)
        if type(offset) is not int or offset % 4 or not 0 <= offset <= self._shared.size - size:
            raise _malformed("a buffer lies outside the shared memory")
        return 0


def _malformed(why: str) -> ProtocolError:
    return ProtocolError(f"A message is malformed: {why}.")
