"""Building all shards from one checkpoint: when a job resumes, and when it has lost a shard that has no backup.

No shard keeps anything newer, so the model is always that of one instant, and what came after it is trained again.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import structs

from heteps.coordinator import saved_job, shard_tasks
from heteps.coordinator.commands import Task
from heteps.coordinator.job import Job, Rollback
from heteps.coordinator.saved_job import SavedJob
from heteps.errors import HetepsError
from heteps.protocol.layout import Layout
from heteps.protocol.messages.commands import FetchSource, LoadCheckpoint, ShardState
from heteps.tables.keys import BUCKETS

_POLL_SECONDS = 0.05
_SKIPPED = 10_000  # numbers of incarnations and plans, which the lost majority may have given out


class _Found(NamedTuple):
    """A checkpoint that a server has open."""

    name: str
    saved: SavedJob
    address: str = ""


def restore(job: Job, rollback: Rollback) -> Task[None]:
    """Carry a rollback out. Workers that have passed the checkpoint's place in the script start that again."""
    members, deadline = job.membership, rollback.since + job.config.deadlines.silence
    while rollback.restart and job.now < deadline and any(server.state == "lost" for server in members.of("server")):
        yield _POLL_SECONDS  # those that take their places are about to join
    name, saved, address = yield from _find(job, rollback)
    of_earlier_run = name == job.checkpoints.resumed_from or rollback.model is not None
    restart = rollback.restart or not (yield from _scripts_can_go_on(job, rollback, saved))
    undone = max(job.pushes - saved.shard.pushes, 0)
    if restart:
        _restart_workers(job)
        saved_job.rewind(job, saved, name if of_earlier_run else None)
    if rollback.cause:
        job.checkpoints.rollbacks += 1
        job.checkpoints.undone_updates += undone
        again = ", and its workers start the script again" if restart else ""
        where = f"{name} ({saved_job.progress(saved)})"
        job.note(f"{rollback.cause}. The job goes back {undone:,} update(s), to {where}{again}.")
    job.rollback, job.revision = Rollback(model=rollback.model), job.revision + (restart or bool(rollback.cause))
    plan = job.plan
    if job.model >= 0:
        state = structs.replace(saved.shard, tallies={}, sequences={}) if of_earlier_run else saved.shard
        job.size_batches()
        for clock in state.clocks if of_earlier_run else ():  # the workers may be others
            clock.lag = shard_tasks.expected_staleness(job)
        extents = [(section.start, section.stop) for section in Layout(job.signature.variables).sections]
        source = FetchSource(address, extents, [(0, BUCKETS)], checkpoint=name)
        plan = yield from shard_tasks.build(job, state, [source], job.tables, clear=True)
    job.rollback, job.pushes = None, saved.shard.pushes
    yield from shard_tasks.publish(job, plan)


def give_up_majority(job: Job, gone: Collection[str]) -> None:
    """Prepare a job for a leader that a majority of its servers has not elected, since those are `gone`.

    Its record may lack what only they knew. So nothing that the job had in flight may count any longer.
    """
    members = job.membership
    for server in members.servers():
        if server.info.instance_id in gone:
            members.lose(server)
    members.incarnations += _SKIPPED
    job.plan = job.plan._replace(version=job.plan.version + _SKIPPED)
    job.roll_back("A majority of the servers was lost", restart=True)


def _find(job: Job, rollback: Rollback) -> Task[_Found]:
    """The newest checkpoint. With backups any server may have coordinated, and may have it on a disk of its own."""
    assert job.config.folder is not None
    servers = job.membership.servers() if job.config.copies > 1 and job.checkpoints.written else [job.leader]
    results = yield dict.fromkeys(
        (server.name for server in servers), LoadCheckpoint(job.config.folder, rollback.model)
    )
    found = [
        _Found(loaded.name, saved_job.load(loaded.name, loaded.state), server.info.address)
        for server in sorted(servers, key=lambda server: server is not job.leader)
        if (loaded := results[server.name].checkpoint)
    ]
    if own := [each for each in found if each.saved.lineage == job.lineage]:
        return max(own, key=lambda each: (len(each.saved.collectives), each.saved.shard.pushes))
    if job.checkpoints.written or job.checkpoints.resumed_from:
        raise HetepsError(
            f"{rollback.cause or 'The job cannot resume'}, and no server finds the checkpoint in {job.config.folder}. "
            "Run the job again, with its first server on the machine that has it."
        )
    return _Found("its start", SavedJob(saved_job.VERSION, job.lineage, -1, [], [], [], ShardState()))


def _scripts_can_go_on(job: Job, rollback: Rollback, saved: SavedJob) -> Task[bool]:
    """Whether all that is undone lies in the open epoch, whose leases then cover it again, or nothing is undone."""
    count, members = len(saved.collectives), job.membership
    if saved.model != job.model or not job.collectives.agrees_with(saved.collectives):
        return False
    if not rollback.cause:
        return True
    if (leases := job.open_epoch) and count == len(job.collectives) and not leases.record.stopped:
        return True

    def unknown() -> bool:
        """Only the workers know of the last pushes, if the server that was lost had the only shard."""
        return any(worker.reported <= rollback.since for worker in members.workers())

    deadline = job.now + job.config.deadlines.silence
    while job.pushes <= saved.shard.pushes and unknown() and job.now < deadline:
        yield _POLL_SECONDS
    return job.pushes <= saved.shard.pushes and not unknown() and not job.weights_set_since(count)


def _restart_workers(job: Job) -> None:
    members = job.membership
    for worker in members.workers():
        members.lose(worker)
        members.expected[worker.name] = job.now
    members.chief, members.chief_done = None, False
    job.outdated, job.no_workers_since = members.incarnations, job.now
