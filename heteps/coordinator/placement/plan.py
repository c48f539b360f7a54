"""The plan of a declared model: its shards, their primaries and their backups."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from msgspec import structs

from heteps.config.job import JobConfig
from heteps.config.units import show_bytes
from heteps.coordinator.membership.members import Member, Membership
from heteps.coordinator.placement import fragments, rows
from heteps.coordinator.placement.dense import Capacity, Placement, place
from heteps.coordinator.placement.reserve import Part, Reserve
from heteps.errors import HetepsError
from heteps.protocol.layout import Layout
from heteps.protocol.messages.base import Range
from heteps.protocol.messages.training import ModelSignature
from heteps.protocol.status import ServerPlacement
from heteps.tables.keys import BUCKETS, Ranges, count_of, mask_of
from heteps.tables.spec import Table

_SHRUNK = "full: limited by the room for its copy"
_NEAR = 1.01  # rooms within this ratio count as equal
_SHRINK = 0.9  # of a shard whose backup finds no room
_SHRUNK_AT_ONCE = 0.1  # of all shards, at most: so a large cluster takes no more attempts than a small one

_FEW_WORKERS = 6  # with more, no earlier release has reserved less than this one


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
    """A job with backups and few workers that does not fit otherwise gets the smaller reserve of earlier releases."""
    reserve = _reserve(signature, membership, config)
    try:
        return _plan(version, model, reserve, membership, held)
    except HetepsError:
        if not reserve.copies or reserve.workers > _FEW_WORKERS:
            raise
    return _plan(version, model, reserve._replace(arriving=1), membership, held)


def _plan(version: int, model: int, reserve: Reserve, membership: Membership, held: HeldRows) -> Plan:
    servers = {server.name: server for server in membership.available_servers()}
    if not servers:
        raise HetepsError("No server is left to hold the model. Start another one.")
    capacities = membership.capacities(servers.values())
    placements = place(reserve, capacities)
    backups: Mapping[str, str] = {}
    if reserve.copies and len(servers) > 1:
        hosts = {name: server.info.host for name, server in servers.items()}
        placements, backups = _with_backups(reserve, placements, hosts, everyone=bool(held.tables))
    routes = []
    for name, placement in zip(servers, placements, strict=True):
        if placement.bytes or held.tables:
            backup = Holder.of(servers[backups[name]]) if backups else None
            routes.append(Route(placement.extents, placement.bytes, Holder.of(servers[name]), backup))
    if reserve.mode == "local":
        cut = fragments.cut(reserve.layout, [route.extents for route in routes])
        routes = [routes[each.part]._replace(extents=each.extents, bytes=each.bytes) for each in cut]
    summaries = {placement.capacity.name: placement.summary() for placement in placements}
    plan = Plan(version, version, model, routes, summaries, [server.incarnation for server in servers.values()])
    plan = _with_buffers(plan._replace(origin=held.plan.origin), reserve, capacities)
    return with_rows(plan, capacities, held) if held.tables else plan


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


def with_backups_added(
    plan: Plan, signature: ModelSignature, membership: Membership, config: JobConfig, table_bytes: float
) -> Plan | None:
    """For a plan with no backups: the same shards and primaries, each with a backup. None if there is no room."""
    servers, held = {server.name: server for server in membership.available_servers()}, plan.held()
    reserve, capacities = _reserve(signature, membership, config), membership.capacities(servers.values())
    buffers = _buffers(plan.routes, reserve, capacities)
    of_rows = [int(table_bytes * count_of(route.buckets) / BUCKETS / rows.USABLE) for route in plan.routes]
    together: defaultdict[object, list[int]] = defaultdict(list)  # a server's fragments get one backup
    for index, route in enumerate(plan.routes):
        buffers[route.primary.name] += of_rows[index]  # they too lie in main memory
        together[route.primary if reserve.mode == "local" else index].append(index)
    room = {c.name: c.less(held[c.name], buffers[c.name]) for c in capacities}
    holders, routes = _Holders(room, {server.name: server.info.host for server in membership.servers()}), [*plan.routes]
    for indices in together.values():
        part, shard = _joined(reserve.layout, [routes[index] for index in indices])
        needed = reserve.for_backup(part, shard) + sum(of_rows[index] for index in indices)
        if not (holder := holders.take(routes[indices[0]].primary.name, part.stored, needed)):
            return None
        for index in indices:
            routes[index] = routes[index]._replace(backup=Holder.of(servers[holder]))
    return _with_buffers(plan._replace(version=plan.version + 1, routes=routes), reserve, capacities)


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


def _reserve(signature: ModelSignature, membership: Membership, config: JobConfig) -> Reserve:
    workers, has_checkpoints = max(len(membership.workers()), 1), config.folder is not None
    return Reserve(Layout(signature.variables), workers, signature.mode.name, config.copies > 1, has_checkpoints)


def _with_buffers(plan: Plan, reserve: Reserve, capacities: Sequence[Capacity]) -> Plan:
    buffers = _buffers(plan.routes, reserve, capacities)
    summaries = {name: structs.replace(each, buffer_bytes=buffers[name]) for name, each in plan.summaries.items()}
    return plan._replace(summaries=summaries)


def _buffers(routes: Sequence[Route], reserve: Reserve, capacities: Sequence[Capacity]) -> Counter[str]:
    """Each server's buffers, for the primaries and the backups that it has."""
    primaries: defaultdict[str, list[Route]] = defaultdict(list)
    backups: defaultdict[tuple[str, str], list[Route]] = defaultdict(list)
    for route in routes:
        primaries[route.primary.name].append(route)
        if route.backup:
            backups[route.backup.name, route.primary.name].append(route)
    buffers = Counter[str]()
    for server in capacities:
        part, shard = _joined(reserve.layout, primaries[server.name])
        buffers[server.name] = reserve.for_primary(part, server.blocks, shard)
    for (name, _), copied in backups.items():
        buffers[name] += reserve.for_backup(*_joined(reserve.layout, copied))
    return buffers


def _joined(layout: Layout, routes: Iterable[Route]) -> tuple[Part, int]:
    """These shards as one part, and the pushed bytes of the largest."""
    parts = [Part.of(layout, route.extents) for route in routes]
    return reduce(Part.plus, parts, Part()), max((part.pushed for part in parts), default=0)


class _Holders:
    """The servers that may take backups, with the room that each has left."""

    def __init__(self, room: dict[str, Capacity], hosts: Mapping[str, str]) -> None:
        self._room, self._hosts, self._taken = room, hosts, Counter[str]()

    def take(self, primary: str, stored: int, buffers: int, rather: str | None = None) -> str | None:
        """Choose a server for a backup: on another machine, then with the fewest, then the emptiest.

        Among those that are about as empty, it takes `rather`.
        """
        room, hosts, taken = self._room, self._hosts, self._taken

        def precedence(name: str) -> tuple[bool, int, float]:
            free = room[name].shard_memory * (_NEAR if name == rather else 1)
            return hosts[name] == hosts[primary], taken[name], -free

        holder = min(
            (name for name in room if name != primary and (not stored + buffers or room[name].holds(stored, buffers))),
            key=precedence,
            default=None,
        )
        if holder:
            room[holder] = room[holder].less(stored, buffers)
            taken[holder] += 1
        return holder


def _with_backups(
    reserve: Reserve, placements: list[Placement], hosts: Mapping[str, str], *, everyone: bool
) -> tuple[list[Placement], dict[str, str]]:
    """Each shard's backup goes to another server, on another machine if one has room. Shards shrink until all fit."""
    capacities = [placement.capacity for placement in placements]
    allowed = {capacity.name: capacity for capacity in capacities}
    while True:
        holders = _Holders({p.capacity.name: p.capacity.less(p.bytes, p.buffer_bytes) for p in placements}, hosts)
        in_turn = sorted((p for p in placements if p.bytes or everyone), key=lambda p: -p.bytes)
        backups: dict[str, str] = {}
        for placement in in_turn:
            primary, part = placement.capacity.name, Part.of(reserve.layout, placement.extents)
            # The last primary must not be the only server that is left without a backup to hold.
            rather = in_turn[-1].capacity.name if len(in_turn) > 1 and placement is in_turn[-2] else None
            if holder := holders.take(primary, part.stored, reserve.for_backup(part), rather):
                backups[primary] = holder
        if not (unbacked := [placement for placement in in_turn if placement.capacity.name not in backups]):
            return placements, backups
        for placement in unbacked[: math.ceil(_SHRUNK_AT_ONCE * len(in_turn))]:
            server = placement.capacity
            if server.gpu_memory is None:
                allowed[server.name] = replace(server, memory=int(_SHRINK * (placement.bytes + placement.buffer_bytes)))
            else:
                allowed[server.name] = replace(server, gpu_memory=int(_SHRINK * placement.bytes))
        try:
            placements = place(reserve, list(allowed.values()))
        except HetepsError:
            raise HetepsError(
                f"The model fits the servers' {show_bytes(sum(c.shard_memory for c in capacities))} of memory once, "
                "but not with a copy of each shard on another server. Add a server, or raise `memory`."
            ) from None
        placements = [
            each if each.capacity is server else replace(each, capacity=server, reason=_SHRUNK)
            for server, each in zip(capacities, placements, strict=True)
        ]
