"""The job's status, built from the coordinator's state."""

from collections.abc import Sequence

from msgspec import structs

from heteps.coordinator.job import Job
from heteps.coordinator.leases.table import LeaseTable
from heteps.coordinator.membership.members import Member
from heteps.coordinator.reporting.bottleneck import diagnose
from heteps.protocol.messages.members import Statistics, Tally
from heteps.protocol.status import (
    PHASES,
    EpochStatus,
    ServerPlacement,
    ServerStatus,
    Status,
    TableStatus,
    Traffic,
    WorkerStatus,
)
from heteps.tables.spec import Table


def describe(job: Job, missing: str | None, epochs_from: int, *, history: bool) -> Status:
    """The status, without the first `epochs_from` epochs. `missing` says in words who has yet to join."""
    members, plan, folder = job.membership, job.plan, job.config.folder
    servers, workers, leader = members.of("server"), members.of("worker"), members.find(job.leader_id)
    sizes = {} if job.signature.custom_loop else job.batch_sizes  # heteps does not size a custom loop's batches
    state = "running" if members.started else "starting"
    if job.ended is not None:
        state = "failed" if job.failure else "finished"
    now = job.now if job.ended is None else job.ended
    training = 0.0 if job.ended is None else _training_seconds(job)
    live = [member for member in (*servers, *workers) if member.live and job.ended is None]
    heard = {member.name for member in live if job.now - member.seen <= job.deadlines.control}
    status = Status(
        name=job.config.cluster.name,
        state=state,
        error=job.failure,
        waiting_for=missing,
        seconds=round(now, 3),
        plan=plan.version,
        reference_batch=job.signature.reference if sizes else None,
        mode=job.signature.mode.name,
        mode_reason=job.choice.reason or None if job.choice and job.choice.collective == job.model else None,
        coordinator=leader.name if leader else None,
        copies=min((len(route.holders) for route in plan.routes), default=job.config.copies),
        servers=[_server(job, server, server.name in heard, training) for server in servers],
        workers=[_worker(job, worker, worker.name in heard, sizes.get(worker.name)) for worker in workers],
        tables=[_table(table, servers) for table in job.tables],
        epochs=[_epoch(leases, members.servers(), now) for leases in job.epochs[epochs_from:]],
        refused={
            "stale": sum(worker.stale for worker in workers),
            "not_finite": sum(member.refused_not_finite for member in (*servers, *workers)),
        },
        inexact_examples=job.unleased_in_doubt + sum(e.record.result.inexact for e in job.epochs if e.record.result),
        checkpoints=None if folder is None else job.checkpoints,
        events=list(job.events),
        speedup=job.history.ledger.recent() if job.ended is None else job.history.ledger.whole(),
    )
    status.bottleneck = diagnose(status, silent=[member.name for member in live if member.name not in heard])
    if history:
        for member in (*servers, *workers):
            job.history.note_state(member, now)
        status.history = job.history.summary(now)
    return status


def _training_seconds(job: Job) -> float:
    """The longest that a worker has spent between its first push and its last."""
    totals = (gauge.total() for gauge in job.gauges.values())
    return max((sum(total[f"trained {phase}"] for phase in PHASES) for total in totals), default=0.0)


def _server(job: Job, server: Member, heard: bool, training: float) -> ServerStatus:
    """A server's status. Its rates are recent or, once the job has ended, averaged over the seconds of `training`."""
    name, statistics = server.name, Statistics() if server.state == "lost" else server.statistics
    unplanned = ServerPlacement(name=name, bytes=0, device=server.info.device or "cpu")
    placement = structs.replace(job.plan.summaries.get(name, unplanned), bytes=statistics.bytes)
    backups = (route.backup.name for route in job.plan.routes if route.backup and route.primary.name == name)
    total = job.gauges[name].total()
    sums, whole = total, training
    if job.ended is None:
        sums = job.gauges[name].recent()
        whole = sums["at"] if heard else 0.0
    return ServerStatus(
        **structs.asdict(placement),
        pid=server.info.pid,
        host=server.info.host,
        state=server.state,
        address=server.info.address,
        table_bytes=statistics.table_bytes,
        copy_on=next(backups, None),
        received_bytes=int(total["received"]),
        sent_bytes=int(total["sent"]),
        busy_seconds=round(total["busy"], 4),
        traffic=Traffic(round(sums["received"] / whole), round(sums["sent"] / whole)) if whole else None,
        load=round(min(sums["busy"] / whole, 1.0), 4) if whole else None,
        queue=round(sums["queued"] / whole, 4) if whole else None,
    )


def _worker(job: Job, worker: Member, heard: bool, batch_size: int | None) -> WorkerStatus:
    """A worker's status. Its rate and its shares of time are recent or, once the job has ended, of the whole job."""
    examples, pushes, staleness, most = job.tallies.get(worker.name, Tally())
    total, ended = job.gauges[worker.name].total(), job.ended is not None
    sums, prefix = (total, "trained ") if ended else (job.gauges[worker.name].recent(), "")
    seconds = {phase: sums[prefix + phase] for phase in PHASES}
    whole = sum(seconds.values()) if ended or heard else 0.0
    unknown = {} if total["input"] else {"input": None}  # only `fit` knows where loading a batch ends
    return WorkerStatus(
        name=worker.name,
        batch_size=batch_size,
        pid=worker.info.pid,
        host=worker.info.host or None,
        state=worker.state,
        outdated=job.is_outdated(worker),
        rank=worker.rank,
        devices=worker.info.devices,
        links=worker.statistics.links,
        logs=worker.statistics.logs,
        examples=examples,
        pushes=pushes,
        staleness_mean=staleness / max(pushes, 1),
        staleness_max=most,
        refused={"stale": worker.stale, "not_finite": worker.refused_not_finite},
        rate=round(sums["examples"] / whole, 2) if whole else None,
        slowdown=worker.slowdown,
        time={phase: round(spent / whole, 4) for phase, spent in seconds.items()} | unknown if whole else None,
        seconds={phase: round(total[phase], 4) for phase in PHASES} | unknown,
    )


def _table(table: Table, servers: Sequence[Member]) -> TableStatus:
    shards = [shard for server in servers if server.state != "lost" for shard in server.statistics.tables]
    rows = sum(shard.rows.get(table.id, 0) for shard in shards)
    return TableStatus(table.name, rows, rows * table.row_bytes)


def _epoch(leases: LeaseTable, servers: Sequence[Member], now: float) -> EpochStatus:
    record, result = leases.record, leases.record.result
    by_shard = (result.examples_by_shard if result else []) or [
        examples if number == leases.number else 0
        for server in servers
        for number, examples in server.statistics.progress
    ]
    return EpochStatus(
        epoch=leases.signature.epoch + 1,
        epochs=leases.signature.epochs,
        examples=min(by_shard, default=0),
        examples_by_shard=by_shard,
        size=_size(leases),
        inexact_examples=result.inexact if result else 0,
        settled=result is not None,
        started=round(record.started, 3),
        seconds=round((now if record.ended is None else record.ended) - record.started, 4),
        logs=record.logs,
    )


def _size(leases: LeaseTable) -> int | None:
    """The number of examples in a dataset is known only once they are applied: its last batch may be short."""
    if leases.signature.nominal and (result := leases.record.result) and not result.stopped:
        return result.examples
    return None if leases.signature.unit else leases.signature.examples
