"""A declared model: where its bytes lie, and what the servers and the workers are told of that."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from heteps.coordinator.membership import Member, Membership
from heteps.coordinator.policy import Policy
from heteps.errors import HetepsError
from heteps.layout import Layout, Variable
from heteps.message import Header
from heteps.placement import Capacity, Placement, Reserve, place
from heteps.units import show_bytes

_SHRINK = 0.9


class Holder(NamedTuple):
    """A server that comes back under a new incarnation holds nothing."""

    name: str
    incarnation: int

    @classmethod
    def of(cls, server: Member) -> "Holder":
        return cls(server.name, server.incarnation)

    def there(self, membership: Membership) -> bool:
        server = membership.members[self.name]
        return server.live and server.incarnation == self.incarnation


class Route(NamedTuple):
    """One shard."""

    pieces: list[list[int]]  # of the layout's bytes: one for each section, perhaps empty
    bytes: int  # weights and optimizer state
    owner: Holder
    copy: Holder | None = None

    @property
    def holders(self) -> list[Holder]:
        return [self.owner, self.copy] if self.copy else [self.owner]


class Plan(NamedTuple):
    version: int = 0  # it grows whenever a shard changes hands
    generation: int = 0  # the version at which the bytes were cut into these shards
    model: int = -1  # the number of the call that declared it
    routes: Sequence[Route] = ()
    summaries: Mapping[str, Header] = {}  # by server
    basis: Sequence[int] = ()  # the incarnations of the servers that it was drawn up for

    def held(self) -> Counter[str]:
        """Bytes by server."""
        held: Counter[str] = Counter()
        for route in self.routes:
            held.update({holder.name: route.bytes for holder in route.holders})
        return held

    def to_wire(self) -> Header:
        return self._asdict()

    @classmethod
    def from_wire(cls, wire: Header) -> "Plan":
        routes = [
            Route(pieces, size, Holder(*owner), copy and Holder(*copy)) for pieces, size, owner, copy in wire["routes"]
        ]
        return cls(**wire)._replace(routes=routes)


def layout_of(terms: Header) -> Layout:
    return Layout([Variable.from_wire(wire) for wire in terms["variables"]])


def basis_of(membership: Membership) -> list[Member]:
    """The servers that a new plan may use."""
    return [server for server in membership.of("server") if server.state == "joined"]


def draw_up(version: int, model: int, terms: Header, membership: Membership, policy: Policy) -> Plan:
    servers = {server.name: server for server in basis_of(membership)}
    if not servers:
        raise HetepsError("No server is left to hold the model. Start another one.")
    layout, capacities = layout_of(terms), membership.capacities(servers.values())
    # A sync round's sum is budgeted as one more worker's buffers.
    workers = max(len(membership.workers()), 1) + (terms.get("mode") == "sync")
    reserve = Reserve(snapshot=policy.folder is not None, log=policy.copies > 1)
    placements = place(layout, capacities, workers, reserve)
    copies: Mapping[str, str] = {}
    if policy.copies > 1 and len(servers) > 1:
        hosts = {name: server.joined["host"] for name, server in servers.items()}
        placements, copies = _with_copies(layout, capacities, workers, reserve, hosts)
    routes = [
        Route(
            [list(piece) for piece in placement.pieces],
            placement.bytes,
            Holder.of(servers[name]),
            Holder.of(servers[copies[name]]) if copies else None,
        )
        for placement in placements
        if placement.bytes and (name := placement.capacity.name)
    ]
    summaries = {c.name: replace(p, capacity=c).summary() for c, p in zip(capacities, placements, strict=True)}
    return Plan(version, version, model, routes, summaries, [server.incarnation for server in servers.values()])


def copied_in_place(plan: Plan, membership: Membership) -> Plan | None:
    """For a plan with no copies: the same shards and owners, each with a copy. None if there is no room."""
    servers, held = {server.name: server for server in basis_of(membership)}, plan.held()
    hosts = {server.name: server.joined["host"] for server in membership.servers()}
    buffers = Counter({name: summary["buffer_bytes"] for name, summary in plan.summaries.items()})
    room = {c.name: c.less(held[c.name], buffers[c.name]) for c in membership.capacities(servers.values())}
    holders: list[str] = []
    for route in plan.routes:
        needed = route.bytes, sum(stop - start for start, stop in route.pieces)
        if not (holder := _take_room(room, needed, route.owner.name, hosts, holders)):
            return None
        holders.append(holder)
    routes = [route._replace(copy=Holder.of(servers[name])) for route, name in zip(plan.routes, holders, strict=True)]
    return plan._replace(version=plan.version + 1, routes=routes)


def check_room_to_move(old: Plan, new: Plan) -> None:
    """While shards move, a server holds its old ones and its new ones. No push is in its buffers then."""
    held = old.held()
    for name, size in new.held().items():
        if held[name] + size > (memory := new.summaries[name]["gpu_memory"] or new.summaries[name]["memory"]):
            raise HetepsError(
                f"{name} would hold {show_bytes(held[name] + size)} while the shards move, "
                f"and has {show_bytes(memory)}. Add a server first."
            )


def _with_copies(
    layout: Layout, capacities: Sequence[Capacity], workers: int, reserve: Reserve, hosts: Mapping[str, str]
) -> tuple[list[Placement], dict[str, str]]:
    """Each shard's copy goes to another server, on another machine if one has room. Shards shrink until all fit."""
    allowed = {capacity.name: capacity for capacity in capacities}
    while True:
        try:
            placements = place(layout, list(allowed.values()), workers, reserve)
        except HetepsError:
            raise HetepsError(
                f"The model fits the servers' {show_bytes(sum(c.shard_memory for c in capacities))} of memory once, "
                "but not with a copy of each shard on another server. Add a server, or raise `memory`."
            ) from None
        room = {c.name: c.less(p.bytes, p.buffer_bytes) for c, p in zip(capacities, placements, strict=True)}
        copies: dict[str, str] = {}
        for placement in sorted((p for p in placements if p.bytes), key=lambda p: -p.bytes):
            owner, needed = placement.capacity.name, (placement.bytes, placement.weight_bytes)
            if not (holder := _take_room(room, needed, owner, hosts, [*copies.values()])):
                if allowed[owner].gpu_memory is None:
                    used = placement.bytes + placement.buffer_bytes
                    allowed[owner] = replace(allowed[owner], memory=int(_SHRINK * used))
                else:
                    allowed[owner] = replace(allowed[owner], gpu_memory=int(_SHRINK * placement.bytes))
                break
            copies[owner] = holder
        else:
            return placements, copies


def _take_room(
    room: dict[str, Capacity], needed: tuple[int, int], owner: str, hosts: Mapping[str, str], taken: list[str]
) -> str | None:
    """For a copy, and for the push that it is receiving. `taken` are the servers that have copies already."""
    others = [name for name in room if name != owner and room[name].times(*needed) >= 1]
    holder = min(
        others,
        key=lambda name: (hosts[name] == hosts[owner], taken.count(name), -room[name].shard_memory),
        default=None,
    )
    if holder:
        room[holder] = room[holder].less(*needed)
    return holder
