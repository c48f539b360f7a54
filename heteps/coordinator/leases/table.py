"""The leases of one epoch: who holds which examples, and whether every shard has applied them all.

In bounded and sync mode a lease is one step. The coordinator grants those, since admission at shards could deadlock.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec import Struct, structs

from heteps.config.deadlines import PARK_SECONDS
from heteps.optimizers.batches import split
from heteps.protocol.messages.base import Logs, Range
from heteps.protocol.messages.commands import EpochReport
from heteps.protocol.messages.leases import EpochResult, Lease, Reach, RequestLease
from heteps.protocol.messages.training import EpochSignature, ModelSignature
from heteps.protocol.ranges import RangeSet, gaps

_ENDLESS = 1 << 62


class EpochRecord(Struct):
    """What outlives the coordinator of an epoch, and what checkpoints store. The shards know its progress."""

    collective: int  # the one that has started it
    size: int  # in positions
    started: float
    ended: float | None = None
    result: EpochResult | None = None
    logs: Logs = {}
    stopped: bool = False
    ran_out: bool = False

    @classmethod
    def starting(cls, collective: int, signature: EpochSignature, now: float) -> "EpochRecord":
        return cls(collective, _ENDLESS if signature.examples is None else signature.examples, now)


class TrainingClock:
    """The seconds of an epoch in which workers could train, which are those that count against a slow one."""

    def __init__(self) -> None:
        self.seconds, self.running = 0.0, True
        self._read: float | None = None

    def advance(self, now: float) -> None:
        """It is advanced several times a second, so a longer gap is a pause of the coordinator itself."""
        if self.running and self._read is not None:
            self.seconds += min(now - self._read, PARK_SECONDS)
        self._read = now


class Holding(NamedTuple):
    """A lease in a worker's hands."""

    lease: Lease
    held: Sequence[Range]  # of its earlier leases, as in `RequestLease`
    steps: int  # that it is to make before it asks again
    since: float  # on the epoch's `TrainingClock`

    @property
    def ranges(self) -> list[Range]:
        return [*self.held, self.lease.range]

    @property
    def examples(self) -> int:
        """What another worker would have to compute, to get as far as this one will have when it asks again."""
        return min(_length([self.lease.range]), self.steps * self.lease.batch) + _length(self.held)


class LeaseTable:
    """The leases of an epoch in async and local mode, which are ranges of positions in the epoch's order.

    It never takes a worker's word that a lease was pushed. When nothing is left to lease, the shards say what they
    have applied, and `settle` leases again whatever any of them lacks.
    """

    lock_step = False  # whether the end of one lease can let another start

    def __init__(self, number: int, signature: EpochSignature, record: EpochRecord) -> None:
        self.number, self.signature, self.record = number, signature, record
        self.holders: dict[int, Holding] = {}  # by incarnation
        self.waiting: dict[int, Reach] = {}  # the incarnations that have asked, and have no lease
        self.clock = TrainingClock()
        self.reviewed = False  # whether a takeover has been considered since the pool ran out
        self.orphans: list[Range] = []  # the leases of workers that have gone. Only the shards know what is left
        self.counted = 0  # examples that count towards the job's iterations, when the shards last said
        self.batches: Mapping[int, int] = {}  # the takers' batch sizes by incarnation, until either changes
        self._all_batches = 0  # their sum
        self._pool = deque([(0, record.size)] if record.size else [])  # what is not leased
        self._uneven = RangeSet()  # what only some shards had, when it was leased again
        self._taken_over = RangeSet()
        self._files: dict[int, Lease] = {}  # the rest of each, while its holder's request is answered
        self._sequences: dict[int, int] = {}
        self._due: list[int] = []

    @property
    def drained(self) -> bool:
        return not self._pool and not self.holders

    @property
    def exhausted(self) -> bool:
        """Whether all that is left is leased."""
        return not self._pool

    def set_batches(self, batches: Mapping[int, int]) -> None:
        self.batches, self._all_batches = batches, sum(batches.values())

    def has_heard(self, holder: int) -> bool:
        return holder in self._sequences

    def is_new(self, holder: int, request: RequestLease) -> bool:
        """Note a request for a lease, and return whether it is new. A repeated one gets the same lease."""
        last = self._sequences.get(holder, -1)
        self._sequences[holder] = max(last, request.sequence)
        return request.sequence > last

    def hear(self, holder: int, request: RequestLease) -> None:
        """Take a new request, which ends the lease before."""
        last = self.holders.get(holder)
        self._finish(holder)
        if last and request.rest is not None and last.lease.range[0] <= request.rest < last.lease.range[1]:
            self._files[holder] = structs.replace(last.lease, range=(request.rest, last.lease.range[1]))
        if request.stop and not self.record.stopped:  # what has reached one shard must still reach the others
            self.abandon()
        if (end := request.end) is not None and end < self.record.size:
            self.record.size, self.record.ran_out = end, True
            self._pool = deque((start, min(stop, end)) for start, stop in self._pool if start < end)

    def lease(self, holder: int, request: RequestLease, most: float) -> Lease | None:
        """A worker's lease of at `most` so many batches, or None if it must wait.

        One that holds unpushed batches never waits, since the epoch cannot end without those.
        """
        if request.sequence != self._sequences[holder]:
            return None
        if holder not in self.holders:
            lease = self._files.pop(holder, None) or self._grant(holder, request, most - request.queued)
            if not (lease := lease or (Lease((0, 0), self.batches[holder]) if request.held else None)):
                self.waiting[holder] = request.reach
                return None
            lease.uneven = bool(self._uneven.overlap(*lease.range))
            self.holders[holder] = Holding(lease, request.held, min(_steps(lease), request.batches), self.clock.seconds)
            self.waiting.pop(holder, None)
        return self.holders[holder].lease

    def headroom(self, expected: int) -> float:
        """The examples that the others can train while one worker makes a step, before they must wait for it.

        `expected` is the size that data of unknown length is likely to have.
        """
        if self.signature.unit:  # the rest of its file can be taken over
            return math.inf
        left = self._left()
        if self.record.size == _ENDLESS and expected > left:
            left = expected - left
        return left + self._all_batches / 2

    def holding(self, holder: int) -> Holding | None:
        """What the epoch waits for from a worker."""
        return self.holders.get(holder)

    def take_over(self, holder: int, idle: int) -> bool:
        """Whether a worker's lease may go to others. If so, the caller must give that worker a new incarnation.

        No example is taken over twice, since it may be the example that is slow, and not the worker.
        """
        holding = self.holding(holder)
        if holding is None or self._taken_over.overlap(*holding.lease.range):
            return False
        self._taken_over.add(*holding.lease.range)
        return True

    def take_due(self) -> list[int]:
        """The workers that wait for a lease, and that the end of another's step may have let in."""
        due, self._due = self._due, []
        return due

    def has_whole_batches(self, lease: Lease) -> bool:
        """Whether a lease's short batch can only be the data's own last one, and no remainder that a fault has left."""
        (start, stop), batch = lease.range, lease.batch
        return bool(self.signature.unit) or not (start % batch or (stop % batch and stop < self.record.size))

    def keep_only(self, takers: set[int]) -> bool:
        """Take back the leases of workers that have gone. Returns whether there were any."""
        gone = self.holders.keys() - takers
        self.waiting = {holder: reach for holder, reach in self.waiting.items() if holder in takers}
        for holder in sorted(gone):
            if self.lock_step:  # its push may still arrive, however stale: so grant nothing until it is fenced
                self._pool.clear()
            else:
                self.orphans += self.holders[holder].ranges
            self._finish(holder)
        return bool(gone)

    def take_orphans(self) -> list[Range]:
        orphans, self.orphans = self.orphans, []
        return orphans

    def refill(self, shards: Sequence[EpochReport], orphans: Sequence[Range]) -> None:
        """Lease next what any shard lacks of `orphans`, so that the shards soon agree again."""
        if not self.record.stopped:
            wanted = RangeSet((start, min(stop, self.record.size)) for start, stop in orphans)
            self._pool.extendleft(reversed(self._gaps(shards, wanted)))

    def forget(self) -> None:
        """Drop all leases, since every holder has been fenced. The pool is filled again from what the shards say."""
        self.keep_only(set())
        self._pool.clear()

    def compact(self) -> None:
        """Free what is kept for each worker, once the epoch is long over."""
        self.waiting, self.batches, self._sequences = {}, {}, {}

    def await_flush(self, takers: Iterable[int]) -> None:
        """Keep the epoch from settling until each of these has asked for a lease, which it does after a flush."""
        self.orphans = []  # that settling covers them
        for taker in takers:
            self.holders[taker] = Holding(Lease((0, 0), 1), (), 0, self.clock.seconds)

    def abandon(self) -> None:
        self.record.stopped = True
        self._pool.clear()

    def settle(self, shards: Sequence[EpochReport], now: float, *, takers: bool) -> None:
        """End the epoch, unless some shard lacks examples and there are `takers` to lease those to."""
        record = self.record
        lacking = self._gaps(shards, _anywhere(shards) if record.stopped else RangeSet([(0, record.size)]))
        self.counted = min(shard.applied.counted for shard in shards)
        if lacking and takers:
            self._pool.extend(lacking)
            return
        examples = [shard.applied.examples for shard in shards]
        metrics = next((shard.metrics for shard in shards if shard.metrics), None)
        record.result = EpochResult(min(examples), examples, self.counted, metrics, record.stopped, record.ran_out)
        record.result.inexact, record.ended = max(shard.applied.inexact for shard in shards), now

    def _finish(self, holder: int) -> None:
        self.holders.pop(holder, None)

    def _gaps(self, shards: Sequence[EpochReport], wanted: RangeSet) -> list[Range]:
        """What any shard lacks of `wanted`, to be leased again."""
        sets, anywhere = [RangeSet(shard.applied.positions) for shard in shards], _anywhere(shards)
        tallied = [
            RangeSet([*applied.positions, *applied.tallied]) for applied in (each.applied for each in shards[:1])
        ]
        lacking = gaps([*sets, *tallied, anywhere], wanted)  # the last two add no gap, but cut them at their edges
        for span in lacking:
            if anywhere.overlap(*span):
                self._uneven.add(*span)
        self.reviewed = False
        return lacking

    def _left(self) -> int:
        """Of data whose length is unknown, as much again as has passed is taken to be left."""
        return self._pool[-1][0] if self._pool and self.record.size == _ENDLESS else _length(self._pool)

    def _grant(self, holder: int, request: RequestLease, most: float) -> Lease | None:
        """At most the batches that the worker asks for, and fewer near the end, so that all finish together."""
        if not (self._pool and request.batches) or most < 1:
            return None
        start, batch = self._pool[0][0], self.batches[holder]
        if unit := self.signature.unit:
            return Lease(self._take(unit - start % unit), batch)
        count = max(1, int(min(request.batches, self._left() // self._all_batches // 2, most / 2)))
        return Lease(self._take(count * batch), batch)

    def _take(self, most: int) -> Range:
        start, stop = self._pool.popleft()
        if start + most < stop:
            self._pool.appendleft((start + most, stop))
        return start, min(stop, start + most)


class BoundedLeaseTable(LeaseTable):
    """The leases of bounded mode: a step is granted only if none in flight can then become staler than the bound.

    A step's staleness is at most all that has been granted, less itself, less what its weights already hold.
    Workers are served in turn, so one whose steps fit within the bound is never starved.
    """

    lock_step = True

    def __init__(self, number: int, signature: EpochSignature, record: EpochRecord, bound: int) -> None:
        super().__init__(number, signature, record)
        self._bound = bound  # in examples
        self._granted = 0
        self._limits: dict[int, int] = {}  # for each step in flight, how large `_granted` may grow
        self._queue: dict[int, None] = {}

    def headroom(self, expected: int) -> float:
        return min(self._bound, super().headroom(expected))

    def keep_only(self, takers: set[int]) -> bool:
        gone = self._queue.keys() - takers
        self._queue = {holder: None for holder in self._queue if holder in takers}
        return super().keep_only(takers) or bool(gone)

    def _finish(self, holder: int) -> None:
        super()._finish(holder)
        self._limits.pop(holder, None)
        self._due = list(islice(self._queue, 1))

    def _grant(self, holder: int, request: RequestLease, most: float) -> Lease | None:
        if most < 1:
            if self._queue.pop(holder, True) is None:
                self._due = list(islice(self._queue, 1))
            return None
        self._queue.setdefault(holder)
        if not self._pool or holder != next(iter(self._queue)):
            return None
        size = min(self.batches[holder], self._pool[0][1] - self._pool[0][0])
        in_flight = _length(holding.lease.range for holding in self.holders.values())
        if in_flight > self._bound or any(self._granted + size > limit for limit in self._limits.values()):
            return None
        # The worker's last reply will do if a fresh pull could promise no newer weights.
        finished = self._granted - in_flight
        pull = request.seen < finished
        del self._queue[holder]
        self._due = list(islice(self._queue, 1))
        self._limits[holder] = max(request.seen, finished) + size + self._bound
        self._granted += size
        return Lease(self._take(size), self.batches[holder], pull)


class SyncLeaseTable(LeaseTable):
    """The leases of sync mode: a round is one reference batch, split among the workers, and rounds do not overlap."""

    lock_step = True

    def __init__(self, number: int, signature: EpochSignature, record: EpochRecord, reference: int) -> None:
        super().__init__(number, signature, record)
        self._reference = reference
        self._parts: dict[int, Lease] = {}  # of the open round, not yet asked for
        self._opened = 0.0

    @property
    def drained(self) -> bool:
        return super().drained and not self._parts

    def holding(self, holder: int) -> Holding | None:
        part = self._parts.get(holder)
        return super().holding(holder) or (Holding(part, (), _steps(part), self._opened) if part else None)

    def take_over(self, holder: int, idle: int) -> bool:
        """The idle worker gets the very same part, so the round stays whole: each shard takes the first that comes."""
        holding = self.holding(holder)
        if holding is None or idle in self._parts:
            return False
        if super().take_over(holder, idle):
            self._parts.pop(holder, None)
            self._finish(holder)
            self._parts[idle], self._opened = holding.lease, self.clock.seconds
        return idle in self._parts

    def keep_only(self, takers: set[int]) -> bool:
        gone = self._parts.keys() - takers
        for holder in gone:
            del self._parts[holder]
            self._pool.clear()  # the round cannot fill, and only settling closes it before the next one's pull
        return super().keep_only(takers) or bool(gone)

    def _grant(self, holder: int, request: RequestLease, most: float) -> Lease | None:
        """A worker that would hold the rounds up has a batch size of 0."""
        if self._pool and not self.holders and not self._parts:
            batches = self.batches
            start, stop = positions = self._take(self._reference - self._pool[0][0] % self._reference)
            for taker, size in split(stop - start, batches).items():
                if size:
                    # A part that has outgrown its worker's batch, since another has gone, takes several pushes.
                    self._parts[taker] = Lease((start, start + size), batches[taker] or 1, pull=True, round=positions)
                    start += size
            self._due, self._opened = list(self._parts), self.clock.seconds
        return self._parts.pop(holder, None)


def _length(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def _steps(lease: Lease) -> int:
    return math.ceil(_length([lease.range]) / lease.batch)


def _anywhere(shards: Sequence[EpochReport]) -> RangeSet:
    """The positions that at least one shard has applied."""
    return RangeSet(positions for shard in shards for positions in (*shard.applied.positions, *shard.applied.anywhere))


def lease_table_for(model: ModelSignature, number: int, signature: EpochSignature, record: EpochRecord) -> LeaseTable:
    if model.mode.name == "sync":
        return SyncLeaseTable(number, signature, record, model.reference)
    if model.mode.name == "bounded":
        return BoundedLeaseTable(number, signature, record, int((model.mode.max_staleness or 0) * model.reference))
    return LeaseTable(number, signature, record)
