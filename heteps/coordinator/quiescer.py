"""Pausing pushes at a consistent cut: a point at which every shard has applied the same ones."""

from collections.abc import Collection, Iterable, Sequence
from itertools import count

from heteps.coordinator import local_cut
from heteps.coordinator.commands import Task
from heteps.coordinator.job import Job
from heteps.coordinator.shard_tasks import pause, to_primaries
from heteps.protocol.messages.commands import Marks, PausedShard, ResumePushes, ShardState

_POLL_SECONDS = 0.01
_REST_SECONDS = 0.3
_FIRST_TIMEOUT = 1.0
_MOST_DOUBLINGS = 6
_FLUSH_RETRIES = 2
_RATE_SECONDS = 0.25
_BUSY = 0.25  # of the best rate at which the servers have lately received


class Quiescer:
    """The task that brings the shards to a consistent cut, with a back-off between attempts that fail.

    A worker has one push in flight. If any shard has taken it, the others are allowed to as well. Uploads that are
    under way finish too, for as long as they keep the servers' links busy, so that none has to be made again.
    """

    def __init__(self, job: Job, term: int) -> None:
        self._job = job
        self._failures, self._not_before = 0, 0.0
        self._cuts = count(term << 32 | 1)  # their numbers grow from one coordinator to the next

    @property
    def backing_off(self) -> bool:
        return self._job.now < self._not_before

    def quiesce(self, *, to_move: bool = False) -> Task[ShardState | None]:
        """Returns the state that all shards share, and leaves them paused. Or gives up, and lets them resume."""
        job = self._job
        if job.is_local:
            return (yield from self._quiesce_local(to_move=to_move))
        deadline, inflow = job.now + self._timeout, _Inflow(job)
        allowed: Marks = {}
        while True:
            shards, workers = (yield from pause(job, allowed)), job.membership.workers()
            if inflow.busy(shards):
                deadline = job.now + self._timeout
            applied = _latest(shard.marks for shard in shards)
            uploads = [shard.uploads for shard in shards if shard.uploads] if job.now <= deadline else []
            if _agree(shards, {worker.info.instance_id for worker in workers}):
                if not uploads and _latest([applied, allowed]) == applied:  # so nothing more can pass
                    return _merged(shards)
            elif not self._can_agree(shards, deadline, stalled=not (inflow.rate and any(s.uploads for s in shards))):
                break
            before, allowed = allowed, _latest([applied, *uploads])
            if allowed == before:
                yield _POLL_SECONDS
        yield from to_primaries(job, ResumePushes())
        return None

    def _quiesce_local(self, *, to_move: bool) -> Task[ShardState | None]:
        """After a few attempts it goes on without the workers that have not flushed. A move voids their leases."""
        job = self._job
        shards = yield from local_cut.flush(job, next(self._cuts), self._timeout)
        behind = local_cut.unflushed(job, shards)
        if behind and self._failures < _FLUSH_RETRIES:
            self.back_off()
            yield from to_primaries(job, ResumePushes())
            return None
        for worker in behind if to_move else ():
            job.membership.renew(worker)
        return local_cut.merged(job, shards)

    def _can_agree(self, shards: Sequence[PausedShard], deadline: float, *, stalled: bool) -> bool:
        """Whether waiting may make the shards agree. If not, this sets the time of the next attempt."""
        job = self._job
        sending = [worker for worker in job.membership.workers() if _differ(shards, str(worker.incarnation))]
        in_round = any(shard.in_round for shard in shards) or _differ(shards, "round")
        leases = job.open_epoch
        if not (sending or (in_round and leases and not leases.drained)) or (leases and leases.orphans):
            self._not_before = job.now + _REST_SECONDS  # only a new lease can make them agree
            return False
        if job.now > deadline:
            for worker in sending if stalled else ():  # another is to finish what it began
                job.membership.renew(worker)
            self.back_off()
        return job.now <= deadline

    def back_off(self) -> None:
        """The pushes may only be slow, so the next attempt has twice the timeout."""
        self._not_before = self._job.now + self._timeout / 2
        self._failures += 1

    def reset(self) -> None:
        self._failures, self._not_before = 0, 0.0

    @property
    def _timeout(self) -> float:
        return (_FIRST_TIMEOUT + 2 * self._job.deadlines.delay) * (1 << min(self._failures, _MOST_DOUBLINGS))


class _Inflow:
    """The rate at which the servers receive bytes during a pause, set against the best that they have lately had."""

    def __init__(self, job: Job) -> None:
        recent = (job.gauges[route.primary.name].recent() for route in job.plan.routes)
        self._job, self._best = job, sum(sums["received"] / sums["at"] for sums in recent if sums["at"])
        self._last: tuple[float, float] | None = None  # a time, and the bytes until then
        self.rate = 0.0

    def busy(self, shards: Sequence[PausedShard]) -> bool:
        """Take a reading. Returns whether it shows anew that uploads keep the links busy."""
        now, arrived = self._job.now, sum(shard.arrived for shard in shards)
        since, before = self._last = self._last or (now, arrived)
        if now - since < _RATE_SECONDS + self._job.deadlines.delay:
            return False
        self._last, self.rate = (now, arrived), (arrived - before) / (now - since)
        self._best = max(self._best, self.rate)
        return self.rate > _BUSY * self._best and any(shard.uploads for shard in shards)


def _latest(marks: Iterable[Marks]) -> Marks:
    latest: Marks = {}
    for each in marks:
        latest |= {key: max(mark, latest.get(key, mark)) for key, mark in each.items()}
    return latest


def _differ(shards: Sequence[PausedShard], key: str) -> bool:
    return any(shard.marks.get(key) != shards[0].marks.get(key) for shard in shards)


def _merged(shards: Sequence[PausedShard]) -> ShardState:
    state = shards[0].state
    for name, table in state.tables.items():
        table.rows = sum(shard.state.tables[name].rows for shard in shards)
    for shard in shards:  # a lost worker may return and resend its last push, which no byte may take twice
        for key, last in shard.state.sequences.items():
            state.sequences[key] = max(last, state.sequences.get(key, last))
    return state


def _agree(shards: Sequence[PausedShard], workers: Collection[str]) -> bool:
    """Lost workers are left out: a last push of theirs that has no lease would never be completed by anyone."""

    def applied(state: ShardState) -> object:
        positions = [(each.number, each.positions) for each in state.applied]
        return positions, {worker: last for worker, last in state.sequences.items() if worker in workers}

    first = applied(shards[0].state)
    return all(not shard.in_round and applied(shard.state) == first for shard in shards)
