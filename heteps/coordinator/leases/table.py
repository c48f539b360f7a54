"""The leases of one epoch: who holds which examples, and whether every shard has applied them all.

In bounded and sync mode a lease is one step. The coordinator grants those, since admission at shards could deadlock.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice

from msgspec import Struct

from heteps.optimizers.batches import split
from heteps.protocol.messages.base import Logs, Range
from heteps.protocol.messages.commands import EpochReport
from heteps.protocol.messages.leases import EpochResult, Lease, RequestLease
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


class LeaseTable:
    """The leases of an epoch in async mode, which are ranges of positions in the epoch's order.

    It never takes a worker's word that a lease was pushed. When nothing is left to lease, the shards say what they
    have applied, and `settle` leases again whatever any of them lacks.
    """

    lock_step = False  # whether the end of one lease can let another start

    def __init__(self, number: int, signature: EpochSignature, record: EpochRecord) -> None:
        self.number, self.signature, self.record = number, signature, record
        self.holders: dict[int, Lease] = {}  # by incarnation
        self.orphans: list[Range] = []  # the leases of workers that have gone. Only the shards know what is left
        self.counted = 0  # examples that count towards the job's iterations, when the shards last said
        self.batches: dict[int, int] = {}  # the takers' batch sizes by incarnation, until either changes
        self._pool = deque([(0, record.size)] if record.size else [])  # what is not leased
        self._sequences: dict[int, int] = {}
        self._due: list[int] = []

    @property
    def drained(self) -> bool:
        return not self._pool and not self.holders

    def hear(self, holder: int, request: RequestLease) -> bool:
        """Whether a request for a lease is new. A new one ends the lease before; a repeated one gets the same."""
        if request.sequence <= self._sequences.get(holder, -1):
            return False
        self._sequences[holder] = request.sequence
        self._finish(holder)
        if request.stop and not self.record.stopped:  # what has reached one shard must still reach the others
            self.abandon()
        if (end := request.end) is not None and end < self.record.size:
            self.record.size, self.record.ran_out = end, True
            self._pool = deque((start, min(stop, end)) for start, stop in self._pool if start < end)
        return True

    def lease(self, holder: int, request: RequestLease, batches: Mapping[int, int]) -> Lease | None:
        """A worker's lease, or None if it must wait. `batches` are the batch sizes of the workers in the epoch."""
        if request.sequence != self._sequences[holder]:
            return None
        if holder not in self.holders and (lease := self._grant(holder, request, batches)):
            self.holders[holder] = lease
        return self.holders.get(holder)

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
        for holder in sorted(gone):
            if self.lock_step:  # its push may still arrive, however stale: so grant nothing until it is fenced
                self._pool.clear()
            else:
                self.orphans.append(self.holders[holder].range)
            self._finish(holder)
        return bool(gone)

    def take_orphans(self) -> list[Range]:
        orphans, self.orphans = self.orphans, []
        return orphans

    def refill(self, shards: Sequence[EpochReport], orphans: Sequence[Range]) -> None:
        """Lease next what any shard lacks of `orphans`, so that the shards soon agree again."""
        if not self.record.stopped:
            wanted = RangeSet((start, min(stop, self.record.size)) for start, stop in orphans)
            self._pool.extendleft(reversed(gaps([RangeSet(shard.applied.positions) for shard in shards], wanted)))

    def forget(self) -> None:
        """Drop all leases, since every holder has been fenced. The pool is filled again from what the shards say."""
        self.keep_only(set())
        self._pool.clear()

    def abandon(self) -> None:
        self.record.stopped = True
        self._pool.clear()

    def settle(self, shards: Sequence[EpochReport], now: float, *, takers: bool) -> None:
        """End the epoch, unless some shard lacks examples and there are `takers` to lease those to."""
        record, sets = self.record, [RangeSet(shard.applied.positions) for shard in shards]
        anywhere = [positions for applied in sets for positions in applied.ranges()]
        lacking = gaps(sets, RangeSet(anywhere if record.stopped else [(0, record.size)]))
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

    def _grant(self, holder: int, request: RequestLease, batches: Mapping[int, int]) -> Lease | None:
        """At most the batches that the worker asks for, and fewer near the end, so that all finish together."""
        if not self._pool:
            return None
        start, batch = self._pool[0][0], batches[holder]
        if unit := self.signature.unit:
            return Lease(self._take(unit - start % unit), batch)
        # Of data whose length is unknown, as much again as has passed is taken to be left.
        left = start if self.record.size == _ENDLESS else sum(stop - start for start, stop in self._pool)
        count = max(1, min(request.batches, left // sum(batches.values()) // 2))
        return Lease(self._take(count * batch), batch)

    def _take(self, most: int) -> Range:
        start, stop = self._pool.popleft()
        if start + most < stop:
            self._pool.appendleft((start + most, stop))
        return start, min(stop, start + most)


class BoundedLeaseTable(LeaseTable):
    """The leases of bounded mode: a step is granted only if none in flight can then become staler than the bound.

    A step's staleness is at most all that has been granted, less itself, less what its weights already hold.
    Workers are served in turn, so a slow one is never starved: the fast wait for it.
    """

    lock_step = True

    def __init__(self, number: int, signature: EpochSignature, record: EpochRecord, bound: int) -> None:
        super().__init__(number, signature, record)
        self._bound = bound  # in examples
        self._granted = 0
        self._limits: dict[int, int] = {}  # for each step in flight, how large `_granted` may grow
        self._queue: dict[int, None] = {}

    def keep_only(self, takers: set[int]) -> bool:
        gone = self._queue.keys() - takers
        self._queue = {holder: None for holder in self._queue if holder in takers}
        return super().keep_only(takers) or bool(gone)

    def _finish(self, holder: int) -> None:
        super()._finish(holder)
        self._limits.pop(holder, None)
        self._due = list(islice(self._queue, 1))

    def _grant(self, holder: int, request: RequestLease, batches: Mapping[int, int]) -> Lease | None:
        self._queue.setdefault(holder)
        if not self._pool or holder != next(iter(self._queue)):
            return None
        size = min(batches[holder], self._pool[0][1] - self._pool[0][0])
        in_flight = sum(lease.range[1] - lease.range[0] for lease in self.holders.values())
        if in_flight > self._bound or any(self._granted + size > limit for limit in self._limits.values()):
            return None
        # The worker's last reply will do if a fresh pull could promise no newer weights.
        finished = self._granted - in_flight
        pull = request.seen < finished
        del self._queue[holder]
        self._due = list(islice(self._queue, 1))
        self._limits[holder] = max(request.seen, finished) + size + self._bound
        self._granted += size
        return Lease(self._take(size), batches[holder], pull)


class SyncLeaseTable(LeaseTable):
    """The leases of sync mode: a round is one reference batch, split among the workers, and rounds do not overlap."""

    lock_step = True

    def __init__(self, number: int, signature: EpochSignature, record: EpochRecord, reference: int) -> None:
        super().__init__(number, signature, record)
        self._reference = reference
        self._parts: dict[int, Lease] = {}  # of the open round, not yet asked for

    @property
    def drained(self) -> bool:
        return super().drained and not self._parts

    def keep_only(self, takers: set[int]) -> bool:
        gone = self._parts.keys() - takers
        for holder in gone:
            del self._parts[holder]
            self._pool.clear()  # the round cannot fill, and only settling closes it before the next one's pull
        return super().keep_only(takers) or bool(gone)

    def _grant(self, holder: int, request: RequestLease, batches: Mapping[int, int]) -> Lease | None:
        if self._pool and not self.holders and not self._parts:
            start, stop = positions = self._take(self._reference - self._pool[0][0] % self._reference)
            for taker, size in split(stop - start, batches).items():
                if size:
                    # A part that has outgrown its worker's batch, since another has gone, takes several pushes.
                    self._parts[taker] = Lease((start, start + size), batches[taker] or 1, pull=True, round=positions)
                    start += size
            self._due = list(self._parts)
        return self._parts.pop(holder, None)


def lease_table_for(model: ModelSignature, number: int, signature: EpochSignature, record: EpochRecord) -> LeaseTable:
    if model.mode.name == "sync":
        return SyncLeaseTable(number, signature, record, model.reference)
    if model.mode.name == "bounded":
        return BoundedLeaseTable(number, signature, record, int((model.mode.max_staleness or 0) * model.reference))
    return LeaseTable(number, signature, record)
