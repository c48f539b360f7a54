"""The write-ahead log of a job's record, from which a first server that restarts takes its job over again."""

import struct
import threading
import zlib
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack

from heteps.protocol.messages.raft import Entries
from heteps.servers.checkpoints import disk

_MAGIC = b"heteps journal 4\n"  # one of another version counts as empty: no member of its job could join
_PREFIX = struct.Struct("<QI")  # the length and CRC-32 of a batch
_GROWTH = 4
_SMALL = 4096  # one block of the disk, which compacting would not free


def _record(entries: Entries) -> bytes:
    packed = msgpack.encode(entries)
    return _PREFIX.pack(len(packed), zlib.crc32(packed)) + packed


def _merge(content: bytes) -> tuple[Entries, int]:
    """The entries up to the first batch that is not whole, and where that starts: 0 if this is no journal."""
    if not content.startswith(_MAGIC):
        return {}, 0
    merged: Entries = {}
    end = len(_MAGIC)
    while (start := end + _PREFIX.size) <= len(content):
        length, checksum = _PREFIX.unpack_from(content, end)
        packed = content[start : start + length]
        if len(packed) < length or zlib.crc32(packed) != checksum:
            break
        try:
            merged |= msgpack.decode(packed, type=Entries)
        except ValueError:  # zeros, as a power cut leaves them, have a valid checksum
            break
        end = start + length
    return merged, end


class Journal:
    """An append-only file of checksummed batches, which is compacted as it grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        merged, self._end = self._read()
        self._merged_size = len(_record(merged))  # when last measured

    def append(self, entries: Entries, afresh: bool) -> None:
        record = _record(entries)
        with self._lock:
            if afresh or not self._end or not self._path.exists():
                self._replace(record)
                return
            with disk.private(self._path, "a") as file:
                file.truncate(self._end)  # drops what a kill left of a batch
                try:
                    disk.write_all(file, record)
                except OSError:
                    file.truncate(self._end)  # gives a full disk its room back
                    raise
            self._end += len(record)
            if self._end > max(_SMALL, _GROWTH * self._merged_size):
                self._merged_size = self._end // 2  # so that a full disk is not tried at every batch
                with suppress(OSError):  # the batch is in, so the append has not failed
                    self._replace(_record(_merge(self._path.read_bytes())[0]))

    def read(self) -> Entries:
        with self._lock:
            return self._read()[0]

    def _read(self) -> tuple[Entries, int]:
        try:
            return _merge(self._path.read_bytes())
        except OSError:
            return {}, 0

    def _replace(self, record: bytes) -> None:
        partial = self._path.with_name(disk.PARTIAL + "journal")
        try:
            with disk.private(partial, "w") as file:
                disk.write_all(file, _MAGIC + record)
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        self._end, self._merged_size = len(_MAGIC) + len(record), len(record)
