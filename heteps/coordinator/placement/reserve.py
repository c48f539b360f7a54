"""The memory that a server needs beside its shards: the most that it can have in use at once."""

from collections.abc import Iterable
from typing import NamedTuple

from heteps.coordinator.placement import fragments
from heteps.optimizers.outer import Outer
from heteps.protocol.bounds import BACKUP_LANES, FULL_LOG_BYTES, FULL_LOG_WRITES, POOL_BYTES, SMALL_BYTES, WORKER_LANES
from heteps.protocol.layout import Layout, Section
from heteps.protocol.messages.base import Range


class Part(NamedTuple):
    """The bytes of a part of a model, by what they cost a server."""

    stored: int = 0  # weights and optimizer state
    pushed: int = 0  # the weights that a push has a gradient for
    based: int = 0  # those of them of which a shard keeps each worker's base

    @classmethod
    def of(cls, layout: Layout, extents: Iterable[Range] | None = None) -> "Part":
        """An extent of each section. By default, the whole model."""
        part = cls()
        sizes = (each.size for each in layout.sections) if extents is None else (b - a for a, b in extents)
        for section, size in zip(layout.sections, sizes, strict=True):
            part = part.plus(cls.byte_of(section), size)
        return part

    @classmethod
    def byte_of(cls, section: Section) -> "Part":
        return cls(1 + len(section.rule.slots), int(section.rule.pushed), int(isinstance(section.rule, Outer)))

    def plus(self, other: "Part", times: int = 1) -> "Part":
        stored, pushed, based = other
        return Part(self.stored + times * stored, self.pushed + times * pushed, self.based + times * based)

    def fraction(self, numerator: int, denominator: int) -> "Part":
        stored, pushed, based = (size * numerator // denominator for size in self)
        return Part(stored, pushed, based)


class Reserve(NamedTuple):
    """What decides a job's buffers. No figure shrinks as a part grows, so the largest that fits can be searched for.

    A worker that shares memory with a server needs no buffer there, but is counted: it may fall back to a socket.
    """

    layout: Layout
    workers: int
    mode: str = "async"
    copies: bool = False
    checkpoints: bool = False
    arriving: int = BACKUP_LANES  # the entries that are counted as on their way to a backup

    def for_primary(self, part: Part, blocks: int, shard: int | None = None) -> int:
        """The buffers of a server with these primaries, whose pool has so many `blocks`.

        `shard` is the pushed bytes of the largest of them. By default it is the most that a cut of the part can give.
        """
        shard = self._largest_shard(part) if shard is None else shard
        directions = 1 if self.mode == "sync" else 2  # the weights of a round are pulled afterwards, in pieces
        size, lanes = directions * shard, self._lanes
        small = self.workers * lanes * min(size, SMALL_BYTES)
        sent = self.workers * min(lanes * size, directions * part.pushed)
        requests = max(small, min(sent, max(blocks * size, POOL_BYTES)))
        # A log has a copy of each push that waits for the backup, and such a push keeps its request's memory.
        if self.mode == "local":  # each fragment has a log of its own, and a request may ask for no reply
            logs, bases = min(requests, self.workers * part.pushed), self.workers * part.based
        else:
            full = max(FULL_LOG_WRITES * part.pushed, FULL_LOG_BYTES + part.pushed)
            logs, bases = min(requests // directions, full), 0
        applying = self._applying(part, self.workers * lanes * shard)
        return requests + applying + bases + self.copies * logs + self.checkpoints * part.stored

    def for_backup(self, part: Part, shard: int | None = None) -> int:
        """The buffers of a server that has the backups of another one's primaries."""
        shard = self._largest_shard(part) if shard is None else shard
        arriving = min(min(self.workers * self._lanes, self.arriving) * shard, self.workers * part.pushed)
        return arriving + self._applying(part, shard)

    @property
    def _lanes(self) -> int:
        return WORKER_LANES if self.mode == "local" else 1

    def _largest_shard(self, part: Part) -> int:
        return min(part.pushed, fragments.largest(self.layout)) if self.mode == "local" else part.pushed

    def _applying(self, part: Part, at_once: int) -> int:
        """A round's sum in sync mode, and in local mode the unpacked changes that are applied `at_once`."""
        return part.pushed if self.mode == "sync" else min(part.pushed, at_once) if self.mode == "local" else 0
