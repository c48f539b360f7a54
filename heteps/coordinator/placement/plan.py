"""The plan of a declared model: its shards, their primaries and their backups."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from heteps.config.job import JobConfig
from heteps.config.units import show_bytes
from heteps.coordinator.membership.members import Member, Membership
from heteps.coordinator.placement import fragments, rows
from heteps.coordinator.placement.dense import Capacity, Placement, Reserve, place
from heteps.errors import HetepsError
from heteps.protocol.layout import Layout
from heteps.protocol.messages.base import Range
from heteps.protocol.messages.training import ModelSignature
from heteps.protocol.status import ServerPlacement
from heteps.tables.keys import BUCKETS, Ranges, count_of, mask_of
from heteps.tables.spec import Table

_SHRINK = 0.9


class Holder(NamedTuple):
    """A server that holds a shard. One that comes back under a new incarnation holds nothing."""

    name: str
    incarnation: int

    @classmethod
    def of(cls, server: Member) -> "Holder":
        return cls(server.name, server.incarnation)

    def address(self, membership: Membership) -> str:
        return membership.members[self.name].info.address

    def there(self, membership: Membership) -> bool:
        server = membership.members[self.name]
        return server.live and server.incarnation == self.incarnation


class Route(NamedTuple):
    """One shard of a plan: its bytes, its rows, and the servers that hold it."""

    extents: Sequence[Range]  # of the layout's bytes: one for each section, perhaps empty
    bytes: int  # weights and optimizer state
    primary: Holder
    backup: Holder | None = None
    buckets: Ranges = ()  # of the tables' keys

    @property
    def holders(self) -> list[Holder]:
        return [self.primary, self.backup] if self.backup else [self.primary]


class Plan(NamedTuple):
    """The division of a model into shards, and the servers that hold them."""

    version: int = 0  # it grows whenever a shard changes hands
    generation: int = 0  # the version at which the bytes were cut into these shards
    model: int = -1  # the number of the collective that declared it
    routes: Sequence[Route] = ()
    summaries: Mapping[str, ServerPlacement] = {}  # by server
    server_set: Sequence[int] = ()  # the incarnations of the servers that it was made for
    origin: int = 0  # the version at which the shards were built afresh or from a checkpoint, and not from other shards

    def held(self) -> Counter[str]:
        """Bytes by server."""
        held: Counter[str] = Counter()
        for route in self.routes:
            held.update({holder.name: route.bytes for holder in route.holders})
        return held

    def free(self, capacities: Iterable[Capacity]) -> dict[str, int]:
        """The main memory that is left for rows, by server."""
        held, buffers = self.held(), Counter({name: each.buffer_bytes for name, each in self.summaries.items()})
        return {each.name: each.less(held[each.name], buffers[each.name]).memory for each in capacities}

    def rooms(self, capacities: Iterable[Capacity]) -> list[int]:
        """The bytes that each shard's rows may take."""
        return rows.rooms(self.free(capacities), [([h.name for h in r.holders], r.buckets) for r in self.routes])


class HeldRows(NamedTuple):
    """What a new plan must know of the tables."""

    tables: Sequence[Table] = ()
    bytes: float = 0.0  # that they take now
    plan: Plan = Plan()  # under which they do


def make_plan(
    version: int, model: int, signature: ModelSignature, membership: Membership, config: JobConfig, held: HeldRows
) -> Plan:
    servers = {server.name: server for server in membership.available_servers()}
    if not servers:
        raise HetepsError("No server is left to hold the model. Start another one.")
    layout, capacities = Layout(signature.variables), membership.capacities(servers.values())
    # A sync round's sum is budgeted as one more worker's buffers.
    workers = max(len(membership.workers()), 1) + (signature.mode.name == "sync")
    is_local = signature.mode.name == "local"
    reserve = Reserve(snapshot=config.folder is not None, log=config.copies > 1, bases=is_local)
    placer = partial(place, layout, workers=workers, reserve=reserve)
    if is_local:  # no step waits for a round trip
        placer = partial(placer, smallest=fragments.SMALLEST_BYTES)
    placements = placer(capacities)
    backups: Mapping[str, str] = {}
    if config.copies > 1 and len(servers) > 1:
        hosts = {name: server.info.host for name, server in servers.items()}
        placements, backups = _with_backups(placer, capacities, hosts, everyone=bool(held.tables))
    routes = []
    for name, placement in zip(servers, placements, strict=True):
        if placement.bytes or held.tables:
            backup = Holder.of(servers[backups[name]]) if backups else None
            routes.append(Route(placement.extents, placement.bytes, Holder.of(servers[name]), backup))
    if is_local:
        cut = fragments.cut(layout, [route.extents for route in routes])
        routes = [routes[each.part]._replace(extents=each.extents, bytes=each.bytes) for each in cut]
    summaries = {c.name: replace(p, capacity=c).summary() for c, p in zip(capacities, placements, strict=True)}
    plan = Plan(version, version, model, routes, summaries, [server.incarnation for server in servers.values()])
    plan = plan._replace(origin=held.plan.origin)
    return with_rows(plan, capacities, held) if held.tables else plan


def preview(
    layout: Layout, tables: Sequence[Table], capacities: Sequence[Capacity], workers: int
) -> list[ServerPlacement]:
    """Each server's summary, for a job that has not started."""
    placements = {placement.capacity.name: placement for placement in place(layout, capacities, workers)}
    routes = [Route([], placement.bytes, Holder(name, 0)) for name, placement in placements.items()]
    plan = Plan(routes=routes, summaries={name: placement.summary() for name, placement in placements.items()})
    return list((with_rows(plan, capacities, HeldRows(tables)) if tables else plan).summaries.values())


def with_rows(plan: Plan, capacities: Sequence[Capacity], held: HeldRows) -> Plan:
    holders = {route.primary.name: [holder.name for holder in route.holders] for route in plan.routes}
    spread = rows.spread(plan.free(capacities), holders, {r.primary.name: r.buckets for r in held.plan.routes})
    routes = [route._replace(buckets=spread[route.primary.name]) for route in plan.routes]
    shares = {
        name: structs.replace(each, table_share=count_of(spread[name]) / BUCKETS)
        for name, each in plan.summaries.items()
    }
    plan = plan._replace(routes=[route for route in routes if route.bytes or route.buckets], summaries=shares)
    rows.check_fit(held.tables, held.bytes, plan.rooms(capacities), [route.buckets for route in plan.routes])
    return plan


def with_backups_added(plan: Plan, membership: Membership, table_bytes: float) -> Plan | None:
    """For a plan with no backups: the same shards and primaries, each with a backup. None if there is no room."""
    servers, held = {server.name: server for server in membership.available_servers()}, plan.held()
    hosts = {server.name: server.info.host for server in membership.servers()}
    buffers = Counter({name: summary.buffer_bytes for name, summary in plan.summaries.items()})
    of_rows = [int(table_bytes * count_of(route.buckets) / BUCKETS / rows.USABLE) for route in plan.routes]
    for route, size in zip(plan.routes, of_rows, strict=True):
        buffers[route.primary.name] += size  # they too lie in main memory
    room = {c.name: c.less(held[c.name], buffers[c.name]) for c in membership.capacities(servers.values())}
    holders: list[str] = []
    for route, size in zip(plan.routes, of_rows, strict=True):
        needed = route.bytes, size + sum(stop - start for start, stop in route.extents)
        if not (holder := _take_room(room, needed, route.primary.name, hosts, holders)):
            return None
        holders.append(holder)
    routes = [route._replace(backup=Holder.of(servers[name])) for route, name in zip(plan.routes, holders, strict=True)]
    return plan._replace(version=plan.version + 1, routes=routes)


def check_room_to_move(old: Plan, new: Plan, table_bytes: float) -> None:
    """While shards move, a server holds its old ones and its new ones. No push is in its buffers then.

    The rows that a primary keeps count once.
    """
    held, buckets = old.held(), Counter[str]()
    for route in (*old.routes, *new.routes):
        buckets.update({holder.name: count_of(route.buckets) for holder in route.holders})
    for route in (route for route in new.routes if route.buckets):
        kept = (mask_of(own.buckets) & mask_of(route.buckets) for own in old.routes if own.primary == route.primary)
        buckets[route.primary.name] -= max((int(mask.sum()) for mask in kept), default=0)
    for name, size in new.held().items():
        dense, of_rows = held[name] + size, int(table_bytes * buckets[name] / BUCKETS)
        memory, gpu = new.summaries[name].memory, new.summaries[name].gpu_memory
        for needed, there in [(dense, gpu), (of_rows, memory)] if gpu else [(dense + of_rows, memory)]:
            if needed > there:
                raise HetepsError(
                    f"{name} would hold {show_bytes(needed)} while the shards move, "
                    f"and has {show_bytes(there)}. Add a server first."
                )


def _with_backups(
    placer: Callable[..., list[Placement]], capacities: Sequence[Capacity], hosts: Mapping[str, str], *, everyone: bool
) -> tuple[list[Placement], dict[str, str]]:
    """Each shard's backup goes to another server, on another machine if one has room. Shards shrink until all fit."""
    allowed = {capacity.name: capacity for capacity in capacities}
    while True:
        try:
            placements = placer(list(allowed.values()))
        except HetepsError:
            raise HetepsError(
                f"The model fits the servers' {show_bytes(sum(c.shard_memory for c in capacities))} of memory once, "
                "but not with a copy of each shard on another server. Add a server, or raise `memory`."
            ) from None
        room = {c.name: c.less(p.bytes, p.buffer_bytes) for c, p in zip(capacities, placements, strict=True)}
        backups: dict[str, str] = {}
        for placement in sorted((p for p in placements if p.bytes or everyone), key=lambda p: -p.bytes):
            primary, needed = placement.capacity.name, (placement.bytes, placement.weight_bytes)
            if not (holder := _take_room(room, needed, primary, hosts, [*backups.values()])):
                if allowed[primary].gpu_memory is None:
                    used = placement.bytes + placement.buffer_bytes
                    allowed[primary] = replace(allowed[primary], memory=int(_SHRINK * used))
                else:
                    allowed[primary] = replace(allowed[primary], gpu_memory=int(_SHRINK * placement.bytes))
                break
            backups[primary] = holder
        else:
            return placements, backups


def _take_room(
    room: dict[str, Capacity], needed: tuple[int, int], primary: str, hosts: Mapping[str, str], taken: list[str]
) -> str | None:
    """Choose a server with room for a backup and the push that it receives. `taken` are those that have backups."""
    others = [name for name in room if name != primary and (room[name].times(*needed) >= 1 or not any(needed))]
    holder = min(
        others,
        key=lambda name: (hosts[name] == hosts[primary], taken.count(name), -room[name].shard_memory),
        default=None,
    )
    if holder:
        room[holder] = room[holder].less(*needed)
    return holder
