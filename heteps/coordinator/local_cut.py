"""The consistent cut of local mode, in which workers read each fragment at another step.

So shards never have the same examples by themselves. For a cut every worker *flushes*: it reads all fragments at one
step and pushes them. The shards hold back only what follows that, and no worker stops training.
"""

from collections.abc import Sequence

from msgspec import structs

from heteps.coordinator.commands import Task
from heteps.coordinator.job import Job
from heteps.coordinator.membership.members import Member
from heteps.coordinator.shard_tasks import pause
from heteps.protocol.messages.commands import AppliedState, PausedShard, ShardState
from heteps.protocol.messages.local import old_shard_key
from heteps.protocol.ranges import RangeSet, common

_POLL_SECONDS = 0.01
_FLUSH_ROUNDS = 4  # each with a step: a flush waits for what is in flight, and for the end of a step


def flush(job: Job, cut: int, seconds: float) -> Task[list[PausedShard]]:
    """Have the workers flush, within so many `seconds` more than that should take. Then hold all pushes."""
    pushers = {key for shard in (yield from pause(job, cut=cut)) for key in shard.state.sequences}
    paces = [pace for worker in job.membership.workers() if (pace := worker.statistics.pace)]
    usual = max((pace.step_seconds + pace.round_seconds for pace in paces), default=0.0)
    deadline = job.now + job.deadlines.heartbeat + _FLUSH_ROUNDS * usual + seconds

    def awaited(worker: Member) -> bool:
        trains = worker.info.instance_id in pushers or worker.statistics.pace or job.open_epoch
        return bool(trains) and worker.statistics.flushed < cut

    job.cut = cut  # only now, since every shard must hold what follows a flush
    while job.now < deadline and any(map(awaited, job.membership.workers())):
        yield _POLL_SECONDS
    job.cut = 0
    return (yield from pause(job))


def unflushed(job: Job, shards: Sequence[PausedShard]) -> list[Member]:
    """The live workers whose steps have not all reached the same shards."""
    return [
        worker
        for worker in job.membership.workers()
        if len({shard.state.sequences.get(worker.info.instance_id) for shard in shards}) > 1
    ]


def merged(job: Job, shards: Sequence[PausedShard]) -> ShardState:
    """One state for all the shards. What only some have, as after a worker's death, counts as yet to be trained."""
    states = [shard.state for shard in shards]
    number = max(state.applied[0].number for state in states)
    applied = [
        each if each.number == number else AppliedState(number) for state in states for each in state.applied[:1]
    ]
    first = applied[0]  # which has the metrics
    joint = structs.replace(
        first,
        positions=common([RangeSet(each.positions) for each in applied]),
        inexact=max(each.inexact for each in applied),
        tallied=RangeSet([*first.positions, *first.tallied]).ranges(),
        anywhere=RangeSet(span for each in applied for span in (*each.positions, *each.anywhere)).ranges(),
    )
    pushes = max(state.pushes for state in states)
    return structs.replace(states[0], applied=[joint], sequences=_sequences(job, states), pushes=pushes)


def _sequences(job: Job, states: Sequence[ShardState]) -> dict[str, int]:
    """The numbers of each worker's last writes, for the merged state.

    For a worker that has not flushed, each shard's own number is kept, so that it can tell which changes to push again.
    """
    keys = dict.fromkeys(key for state in states for key in state.sequences)
    sequences = {key: max(state.sequences.get(key, 0) for state in states) for key in keys}
    for worker in (member.info.instance_id for member in job.membership.of("worker")):
        by_shard = [state.sequences.get(worker, 0) for state in states]
        if len(set(by_shard)) > 1:
            sequences[worker] = min(by_shard)
            sequences |= {old_shard_key(worker, shard): last for shard, last in enumerate(by_shard)}
    return sequences
