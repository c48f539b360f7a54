"""The one message format of every link: a prefix, a msgpack header, then raw little-endian buffers.

A request carries buffers, and names the buffers that its reply is to fill. Both ends therefore know every
size in advance, and bytes are read straight into their destination. A buffer that lies in memory which both
ends have mapped travels as its offset.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import msgpack
import numpy as np
from numpy.typing import NDArray

from heteps import errors
from heteps.errors import HetepsError, ProtocolError
from heteps.layout import ALIGNMENT, aligned

Header = dict[str, Any]
Buffer = NDArray[np.uint8]

VERSION = 1
MAX_HEADER_BYTES = 16 << 20
TRANSFER_BYTES = 4 << 20  # the most that one read or assignment moves

_MAGIC = b"HTPS"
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


def _frame(content: object) -> memoryview:
    packed = msgpack.packb(content)
    if len(packed) > MAX_HEADER_BYTES:
        raise ProtocolError(f"A header of {len(packed):,} bytes is over the limit of {MAX_HEADER_BYTES:,}.")
    return memoryview(_PREFIX.pack(_MAGIC, VERSION, len(packed)) + packed)


def _fill(stream: Readable, target: memoryview) -> None:
    while len(target):
        count = stream.readinto(target)
        if not count:
            raise EOFError("the connection was closed")
        target = target[count:]


def _read_frame(stream: Readable) -> Any:
    prefix = bytearray(_PREFIX.size)
    _fill(stream, memoryview(prefix))
    magic, version, length = _PREFIX.unpack(prefix)
    if magic != _MAGIC or length > MAX_HEADER_BYTES:
        raise ProtocolError("That is not a heteps message.")
    if version != VERSION:
        raise ProtocolError(
            f"Protocol version {version} met version {VERSION}. Install the same heteps on every member."
        )
    packed = bytearray(length)
    _fill(stream, memoryview(packed))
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
    """The answering end of a connection. It reuses one block of memory, of at most `limit()` bytes."""

    def __init__(self, limit: Callable[[], int], shared: Buffer | None = None) -> None:
        self._limit = limit
        self._shared = shared if shared is not None else allocate(0)
        self._scratch = allocate(0)
        self._owed: list[memoryview] = []

    def decode(self, stream: Readable) -> Request:
        """The next request, once all of it has arrived."""
        content = _read_frame(stream)
        try:
            header, places, reply_places = content
            buffers = self._resolve([*places, *reply_places])
        except (ValueError, TypeError) as error:
            raise ProtocolError(f"A message is malformed: {error}.") from None
        if not isinstance(header, dict):
            raise ProtocolError("A message is malformed: its header is not a map.")
        given, into = buffers[: len(places)], buffers[len(places) :]
        for (_, offset), buffer in zip(places, given, strict=True):
            if offset is None:
                _fill(stream, buffer.data)
        self._owed = [b.data for (_, offset), b in zip(reply_places, into, strict=True) if offset is None]
        return Request(header, given, into)

    def encode(self, reply: Header) -> list[memoryview]:
        return [_frame(reply)] if "error" in reply else [_frame(reply), *self._owed]

    def _resolve(self, places: Sequence[tuple[int, int | None]]) -> list[Buffer]:
        for size, offset in places:
            if not isinstance(size, int) or size < 0:
                raise ValueError("a buffer has no valid size")
            if offset is not None and (offset % 4 or not 0 <= offset <= self._shared.size - size):
                raise ValueError("a buffer lies outside the shared memory")
        needed = sum(aligned(size) for size, offset in places if offset is None)
        if needed > self._scratch.size:
            if needed > self._limit():
                raise ValueError(f"its {needed:,} bytes are over the limit of {self._limit():,}")
            self._scratch = allocate(needed)
        buffers, used = [], 0
        for size, offset in places:
            if offset is None:
                buffers.append(self._scratch[used : used + size])
                used += aligned(size)
            else:
                buffers.append(self._shared[offset : offset + size])
        return buffers
