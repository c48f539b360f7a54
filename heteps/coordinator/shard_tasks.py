"""The coordinator's tasks that create shards, move them, and promote their backups after a loss."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, repeat

from msgspec import structs

from heteps.coordinator.commands import CommandFailed, Task
from heteps.coordinator.job import Job
from heteps.coordinator.placement.plan import Holder, Plan
from heteps.errors import listed
from heteps.optimizers.batches import expected_lag
from heteps.optimizers.staleness import MEMORY_GROWTH, Clock
from heteps.protocol.layout import Layout
from heteps.protocol.messages import commands
from heteps.protocol.messages.commands import BuildShards, FetchSource, OpenPlan, ShardState, TableState
from heteps.protocol.messages.training import ModelSignature
from heteps.tables.spec import Table

_Build = tuple[Holder, int, ShardState]  # who is to build which shard, and its state


def place(job: Job) -> Task[None]:
    """Create the shards of a model that is being declared. They take over the rows of the tables that live on."""
    if job.plan.routes and (first := job.plan.routes[0].primary).there(job.membership):
        yield {first.name: commands.Ping()}  # for its latest tallies, which go on
    kept = {table.id for table in job.tables if table.declared_in < job.model}
    stored = [table for table in job.tables_in(job.plan.model) if table.id in kept]
    plan = _with_backups_promoted(job)
    if stored and (lost := [r.primary.name for r in plan.routes if r.buckets and not r.primary.there(job.membership)]):
        job.roll_back(f"{listed(lost)} has lost its rows while a new model was declared")
        return
    tables, sources = (yield from _pause_for_rows(job, plan)) if stored else ({}, [])
    state = ShardState(tallies=job.tallies, pushes=job.pushes, tables={t.id: tables[t.id] for t in stored})
    yield from publish(job, (yield from build(job, state, sources, stored, clear=not stored)))


def build(
    job: Job, state: ShardState, sources: Sequence[FetchSource], stored: Sequence[Table], *, clear: bool
) -> Task[Plan]:
    """Have the servers build all shards of a new plan. With `clear`, each frees the old ones before it takes any."""
    job.size_batches()
    plan = job.make_plan(sum(state.tables[t.id].rows * t.row_bytes for t in job.tables if t.id in state.tables))
    builds = _builds(job, plan, _all_of(plan, state), sources, stored)
    builds = {server.name: builds.get(server.name) or BuildShards(0, [], []) for server in job.membership.servers()}
    yield {name: structs.replace(each, clear=clear) for name, each in builds.items()}
    return plan._replace(origin=plan.version)


def _pause_for_rows(job: Job, plan: Plan) -> Task[tuple[dict[str, TableState], list[FetchSource]]]:
    """Of the model before: each table's time and number of rows, and where to fetch those rows and nothing else."""
    yield from publish(job, plan, paused=True)
    shards = [shard.state.tables for shard in (yield from pause(job))]
    tables = {name: TableState(t.time, sum(shard[name].rows for shard in shards)) for name, t in shards[0].items()}
    nothing = [(0, 0)] * len(Layout(job.signature.variables).sections)
    return tables, [structs.replace(source, extents=nothing) for source in sources_of(job)]


def move(job: Job, plan: Plan, state: ShardState) -> Task[None]:
    """While pushes are paused, and all shards agree on `state`: fetch the bytes of new shards from the old ones."""
    yield _builds(job, plan, _all_of(plan, state), sources_of(job))
    yield from publish(job, plan)


def add_backups(job: Job, plan: Plan) -> Task[bool]:
    """Give each shard the backup that `plan` has for it. The shards need not agree, since each is copied as it is."""
    paused = yield from pause(job)
    if any(shard.in_round for shard in paused):
        yield from to_primaries(job, commands.ResumePushes())
        return False
    pairs = zip(plan.routes, paused, strict=True)
    yield _builds(job, plan, [(r.backup, shard.shard, shard.state) for r, shard in pairs if r.backup], sources_of(job))
    yield from publish(job, plan)
    return True


def recover(job: Job) -> Task[None]:
    """After the loss of a server or of the coordinator: backups take over. If a shard has none, the job rolls back."""
    plan = _with_backups_promoted(job)
    if lost := dict.fromkeys(route.primary.name for route in plan.routes if not route.primary.there(job.membership)):
        job.roll_back(f"{listed(lost)} has lost its shard, which has no copy")
    else:
        yield from publish(job, plan)


def _with_backups_promoted(job: Job) -> Plan:
    members, plan = job.membership, job.plan
    if all(holder.there(members) for route in plan.routes for holder in route.holders):
        return plan
    # No backup is kept: its primary may have applied more than it has, and only a new plan can make that good.
    primaries = [next((h for h in route.holders if h.there(members)), route.primary) for route in plan.routes]
    routes = [route._replace(primary=each, backup=None) for route, each in zip(plan.routes, primaries, strict=True)]
    return plan._replace(version=plan.version + 1, routes=routes)


def publish(job: Job, plan: Plan, *, paused: bool = False) -> Task[None]:
    """Make it the job's plan. No server hears of it before it is committed. This also ends any pause of pushes."""
    job.plan, members, fence = plan, job.membership, job.membership.fence()
    roles = {s.name: OpenPlan(plan.version, plan.generation, fence, paused, [], []) for s in members.servers()}
    rooms = plan.rooms(members.capacities(members.of("server"))) if any(r.buckets for r in plan.routes) else []
    for index, route in enumerate(plan.routes):
        if route.primary.there(members):
            backup = route.backup.address(members) if route.backup else None
            roles[route.primary.name].primaries.append(commands.Primary(index, backup, rooms[index] if rooms else None))
        if route.backup:
            roles[route.backup.name].backups.append(index)
    yield roles


def to_primaries(job: Job, command: commands.Command) -> Task[list[commands.CommandResult]]:
    primaries = {route.primary.name: command for route in job.plan.routes if route.primary.there(job.membership)}
    return list((yield primaries).values()) if primaries else []


def pause(job: Job, allowed: commands.Marks | None = None, cut: int = 0) -> Task[list[commands.PausedShard]]:
    """Pause pushes, and return each shard's state, in the order of the plan."""
    results = yield from to_primaries(job, commands.PausePushes(allowed or {}, cut))
    shards = sorted((shard for result in results for shard in result.paused), key=lambda shard: shard.shard)
    tables = {table.id for table in job.tables_in(job.plan.model)}
    if not all(result.paused for result in results) or any(shard.state.tables.keys() != tables for shard in shards):
        raise CommandFailed("A server has not reported the state of the shard that the plan gives it.")
    return shards


def settle(job: Job) -> Task[list[commands.EpochReport]]:
    """Fence and report the last epoch, as one operation: what a fenced worker has not pushed never arrives."""
    results = yield from to_primaries(job, commands.SettleEpoch(len(job.epochs) - 1, job.membership.fence()))
    if not all(result.reports for result in results):
        raise CommandFailed("A server has not reported what its shard has applied.")
    return sorted((report for result in results for report in result.reports), key=lambda report: report.shard)


def sources_of(job: Job, snapshot: int | None = None) -> list[FetchSource]:
    """Where a server can fetch the model's bytes."""
    return [
        FetchSource(
            route.primary.address(job.membership), route.extents, route.buckets, job.plan.version, index, snapshot
        )
        for index, route in enumerate(job.plan.routes)
    ]


def _all_of(plan: Plan, state: ShardState) -> list[_Build]:
    return [(holder, index, state) for index, route in enumerate(plan.routes) for holder in route.holders]


def _builds(
    job: Job,
    plan: Plan,
    shards: Iterable[_Build],
    sources: Sequence[FetchSource],
    stored: Sequence[Table] | None = None,
) -> dict[str, BuildShards]:
    """The command for each server that is to build a shard. `stored` are the tables that the sources have rows of."""
    clocks, sections = _first_clocks(job), Layout(job.signature.variables).sections
    stored = job.tables if stored is None else stored
    specs = defaultdict(list)
    for holder, index, state in shards:
        route = plan.routes[index]
        own = [(s.rule.spec(), extent, s.optimizer) for s, extent in zip(sections, route.extents, strict=True)]
        spec = commands.ShardSpec(index, own, clocks, state, holder == route.primary, route.buckets, job.tables, stored)
        specs[holder.name].append(spec)
    return {name: BuildShards(plan.generation, own, sources) for name, own in specs.items()}


def _first_clocks(job: Job) -> list[Clock]:
    """Each optimizer's clock as its model is declared.

    A model that this job has trained before, as a loop around `fit` does, keeps the memory that it has gained. One
    that comes with steps from elsewhere may have a momentum of one machine, so it warms up as a new one does.
    """
    model, lag = job.signature, expected_staleness(job)
    counts = [
        each.broadcast.chief.iterations
        for _, each in job.collectives.stored(0, job.model + 1)
        if isinstance(each.signature, ModelSignature) and each.signature.variables == model.variables
    ]
    return [
        Clock(model.reference, lag, now, correction=model.mode.correction, grown=MEMORY_GROWTH * max(now - before, 0))
        for now, before in zip(counts[-1], chain(counts[0], repeat(0)), strict=False)
    ]


def expected_staleness(job: Job) -> float:
    """The staleness to expect before any has been measured."""
    mode, sizes = job.signature.mode, job.sizer.sizes.values()
    if mode.name == "sync" or not sizes:
        return 0.0
    lag = expected_lag(sizes, job.signature.reference)
    return lag if mode.max_staleness is None else min(lag, mode.max_staleness)
