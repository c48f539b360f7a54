"""A job's members: who is in it, who is missing or lost, each worker's rank, and who is chief."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct, structs

from heteps.config import devices, settings
from heteps.config.cluster import Cluster, Group, ServerGroup, WorkerGroup
from heteps.config.deadlines import DelayEstimate
from heteps.coordinator.placement.dense import FIRST_GPU, Capacity
from heteps.errors import HetepsError, NeedsGpu, suggestion
from heteps.protocol.messages.commands import Fence
from heteps.protocol.messages.members import MemberInfo, Position, Role, Statistics, checksum_of

G = TypeVar("G")
State = Literal["joined", "draining", "lost", "left"]  # one that is lost may come back


class NodeRanks(NamedTuple):
    """A worker's node, the rank of that node, and the worker's rank on it."""

    host: str
    node_rank: int
    local_rank: int


class Member(Struct, dict=True, eq=False):
    """One process of a job, known by its instance id. The fields are recorded, and the other attributes are not.

    Its incarnation is a fencing number: it gets a new one whenever what it has in flight must not arrive.
    Whoever changes a field calls `Membership.updated`.
    """

    name: str
    incarnation: int  # unique in the job
    info: MemberInfo
    state: State = "joined"
    rank: int | None = None
    node_ranks: NodeRanks | None = None
    stale: int = 0  # pushes that were refused, under this name
    not_finite: int = 0  # likewise, before this process
    # In local mode, a worker's first incarnation whose unpushed steps still count. Others train the earlier ones again.
    valid_from: int = 0
    measured_bandwidth: float | None = None  # of a server, in bits a second

    def __post_init__(self) -> None:
        self.seen = 0.0
        self.delay = DelayEstimate()  # of a worker's link
        self.cut_off = False  # whether its last message said that it cannot reach a server
        self.connected = False  # whether its process keeps a connection to the coordinator alive
        self.reported = 0.0  # when its statistics last came
        self.active = 0.0  # and when they last showed more activity
        self.told = False  # whether it has heard of the job's end
        self.collective = -1  # the last one that it has reached
        self.straggler = False  # collectives open without it, until it has caught up
        self.failed_rejoins = 0  # how often in a row it was lost without having pushed
        self.statistics = Statistics()
        self.slowdown: float | None = None  # as in `WorkerStatus`

    @property
    def live(self) -> bool:
        return self.state in ("joined", "draining")

    @property
    def refused_not_finite(self) -> int:
        return self.not_finite + self.statistics.not_finite


@dataclass(eq=False)
class MembershipRecord:
    """The attributes of a `Membership` that are recorded together, as one entry."""

    incarnations: int = 0
    chief: str | None = None  # an instance id
    chief_done: bool = False  # a chief has left with nothing after it undone
    expected: dict[str, float] = field(default_factory=dict)  # workers that are starting again, and since when


class _Lists:
    """The members of one role, in the orders that are asked for. Each list is made at its first use."""

    def __init__(self, role: Role, members: Mapping[str, Member], first: Iterable[str]) -> None:
        self._role, self._members, self._first = role, members, first

    @cached_property
    def listed(self) -> list[Member]:
        names = dict.fromkeys([*self._first, *self._members])
        return [member for name in names if (member := self._members.get(name)) and member.info.role == self._role]

    @cached_property
    def joined(self) -> list[Member]:
        return [member for member in self.listed if member.state == "joined"]

    @cached_property
    def live(self) -> list[Member]:
        return [member for member in self._by_rank if member.live]

    @cached_property
    def ranked(self) -> list[Member]:
        return [member for member in self._by_rank if member.rank is not None]

    @cached_property
    def addresses(self) -> list[str]:
        return [member.info.address for member in self.live]

    @cached_property
    def checksum(self) -> int:
        return checksum_of(self.addresses)

    @cached_property
    def _by_rank(self) -> list[Member]:
        return sorted((m for m in self._members.values() if m.info.role == self._role), key=lambda m: m.rank or 0)


class Membership(MembershipRecord):
    """The members of a job by name, set against those that its cluster file lists."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.members: dict[str, Member] = {}
        self.started = False  # all the first members have been here
        self.resumed = False  # from a checkpoint. The job that wrote it may turn out to be running still
        self._cluster = cluster
        self._first: dict[Role, Mapping[str, object]] = {
            "server": cluster.server_members,
            "worker": cluster.worker_members,
        }
        # Where a cluster is only counts, names carry no settings, and any name may take a place.
        self._any_name = cluster == Cluster.of(*map(len, self._first.values()))
        self._by_id: dict[str, Member] = {}
        self._lists = {role: _Lists(role, self.members, first) for role, first in self._first.items()}
        self._unrecorded: dict[str, None] = {}
        self._working: set[str] = set()  # the live workers
        self._found = 0  # the place among the workers at which `any_worker` last stopped

    def updated(self, member: Member) -> None:
        """Note that a member's fields have changed, so that it is recorded and listed again."""
        role = member.info.role
        self._lists[role] = _Lists(role, self.members, self._first[role])
        self._unrecorded[member.name] = None
        self._working.discard(member.name)
        if role == "worker" and member.live:
            self._working.add(member.name)

    def set_state(self, member: Member, state: State) -> None:
        member.state = state
        self.updated(member)

    def take_unrecorded(self) -> list[tuple[str, Member]]:
        """The members that have changed since the last call, by name."""
        names, self._unrecorded = self._unrecorded, {}
        return [(name, self.members[name]) for name in names if name in self.members]

    def add(self, member: Member) -> Member:
        """Store a member. It takes the rank and counts of any old one of its name, and on that node its local rank."""
        if old := self.members.get(member.name):
            self._by_id.pop(old.info.instance_id, None)
            member.rank, member.stale, member.not_finite = old.rank, old.stale, old.refused_not_finite
            if old.node_ranks and old.node_ranks.host == member.info.host:
                member.node_ranks = old.node_ranks
        self.members[member.name] = self._by_id[member.info.instance_id] = member
        self.updated(member)
        return member

    def admit(self, name: str, info: MemberInfo) -> Member:
        info = self._with_device(name, info) if info.role == "server" else info
        self.incarnations += 1
        member = self.add(Member(name, self.incarnations, info))
        self.expected.pop(name, None)
        self._rank()
        return member

    def renew(self, member: Member, *, keep_steps: bool = False) -> None:
        """Give a member a new incarnation. With `keep_steps`, a worker in local mode is to push what it has trained."""
        self.incarnations += 1
        member.incarnation = self.incarnations
        if not keep_steps:
            member.valid_from = member.incarnation
        self.set_state(member, "joined")

    def lose(self, member: Member) -> None:
        """Mark a member as lost. Before the job starts, its place is simply free again."""
        self.set_state(member, "lost")
        if not self.started:
            del self.members[member.name], self._by_id[member.info.instance_id]

    def excuse(self, name: str) -> Member:
        """Stop waiting for a worker whose process has ended for good, perhaps without ever joining."""
        self.expected.pop(name, None)
        member = self.members.setdefault(name, Member(name, 0, MemberInfo("worker"), "left"))
        self.updated(member)
        self._rank()
        return member

    def find(self, instance_id: str | None) -> Member | None:
        return self._by_id.get(instance_id) if instance_id else None

    def name_for(self, role: Role, asked: str | None) -> str:
        """A member with no name takes one that is missing, else that of one that is lost, else a new one."""
        first = self._first[role]
        if not asked:
            lost = (member.name for member in (self.of(role) if self.started else ()) if member.state == "lost")
            spare = (f"{role}-{index}" for index in range(len(self.members) + 1))
            free = (name for name in first if name not in self.members and not self.started)
            return next(free, None) or next(lost, None) or next(name for name in spare if name not in self.members)
        groups: Mapping[str, Group] = self._cluster.servers if role == "server" else self._cluster.workers
        late = self.started or self.resumed
        if not (self._any_name or asked in first or (late and _group(groups, asked) is not None)):
            raise HetepsError(f"The cluster has no {role} '{asked}'. {suggestion(asked, first)}")
        if (other := self.members.get(asked)) and other.info.role != role:
            raise HetepsError(f"The job already has a {other.info.role} '{asked}'. Give this {role} another name.")
        return asked

    def missing(self) -> list[str]:
        names = []
        for role, first in () if self.started else self._first.items():
            substitutes = sum(m.name not in first for m in self.of(role)) if self._any_name else 0
            names += [name for name in first if name not in self.members][substitutes:]
        return names

    def of(self, role: Role) -> Sequence[Member]:
        """The members of one role, in the cluster file's order and then in order of arrival."""
        return self._lists[role].listed

    def servers(self) -> Sequence[Member]:
        """The live servers, in order of arrival."""
        return self._lists["server"].live

    def available_servers(self) -> Sequence[Member]:
        """The servers that a new plan may use."""
        return self._lists["server"].joined

    def addresses(self) -> list[str]:
        return self._lists["server"].addresses

    def checksum(self) -> int:
        """Of the servers' `addresses`."""
        return self._lists["server"].checksum

    def workers(self) -> Sequence[Member]:
        """The live workers, by rank."""
        return self._lists["worker"].live

    @property
    def has_workers(self) -> bool:
        return bool(self._working)

    def any_worker(self, test: Callable[[Member], bool]) -> bool:
        """Whether a live worker passes a test, such as that it has yet to reach a barrier.

        The search goes on from where it last stopped, so asking at every arrival costs about two passes in all.
        """
        workers = self.workers()
        for place in range(self._found, self._found + len(workers)):
            if test(workers[place % len(workers)]):
                self._found = place % len(workers)
                return True
        return False

    def fence(self) -> Fence:
        return Fence(self.incarnations, [worker.incarnation for worker in self.workers()])

    def live_chief(self) -> Member | None:
        chief = self.find(self.chief)
        return chief if chief and chief.live else None

    def appoint(self, reached: int = -1) -> Member | None:
        """The chief, who stays so while it lives and has `reached` that collective. Else the worker furthest along."""
        chief = self.live_chief()
        if chief is None or chief.collective < reached:
            chief = max(self.workers(), key=lambda worker: worker.collective, default=None)
        self.chief = chief.info.instance_id if chief else None
        return chief

    def position(self, worker: Member) -> Position:
        if not worker.node_ranks:  # an earlier release has recorded none
            self._rank_nodes()
        size = len(self._lists["worker"].ranked)
        assert worker.rank is not None and worker.node_ranks
        return Position(worker.rank, worker.node_ranks.local_rank, worker.node_ranks.node_rank, size)

    def groups(self) -> dict[str, WorkerGroup]:
        """The settings of the live workers."""
        return {w.name: _group(self._cluster.workers, w.name) or WorkerGroup() for w in self.workers()}

    def capacities(self, servers: Iterable[Member]) -> list[Capacity]:
        workers = Counter(member.info.host for member in self.workers())
        hosts = {member.info.host for member in self.members.values() if member.live}
        capacities = []
        for server in servers:
            own, group = server.info, _group(self._cluster.servers, server.name) or ServerGroup()
            capacities.append(
                Capacity(
                    server.name,
                    memory=own.memory or group.memory or own.machine_memory,
                    bandwidth=own.bandwidth or group.bandwidth or server.measured_bandwidth,
                    share=own.share or group.share,
                    # A job on one machine uses no network card: it stands in for the cluster declared.
                    local_workers=workers[own.host] if len(hosts) > 1 else 0,
                    device=own.device or "cpu",
                    gpu_memory=own.gpu_memory,
                    measured=bool(server.measured_bandwidth and not (own.bandwidth or group.bandwidth)),
                    blocks=own.blocks or settings.buffers(group.env),
                )
            )
        return capacities

    def _with_device(self, name: str, info: MemberInfo) -> MemberInfo:
        """A server's own choice of device comes before its group's."""
        group = _group(self._cluster.servers, name) or ServerGroup()
        device = info.device or (FIRST_GPU if group.gpu else "cpu")
        if device != "cpu" and not info.gpu_memory:
            raise NeedsGpu(f"{name} has `gpu: 1` in the cluster file")
        return structs.replace(info, device=device, gpu_memory=None if device == "cpu" else info.gpu_memory)

    def _rank(self) -> None:
        """Ranks are fixed once everyone is here. A worker that joins later takes the next one.

        Workers are ordered by node, as the nodes first appear, and then by device, so that local rank i has GPU i.
        """
        self.started |= len(self.members) >= sum(map(len, self._first.values())) and not self.missing()
        if self.started:
            workers = [member for member in self.of("worker") if member.live or member.rank is not None]
            unranked = [member for member in workers if member.rank is None]
            nodes = {host: index for index, host in enumerate(dict.fromkeys(m.info.host for m in unranked))}
            unranked.sort(key=lambda member: (nodes[member.info.host], devices.precedence(member.info.devices)))
            for rank, member in enumerate(unranked, len(workers) - len(unranked)):
                member.rank = rank
                self.updated(member)
            self._rank_nodes()

    def _rank_nodes(self) -> None:
        """Give the lowest free node and local ranks to workers that are new or have moved.

        The others have read their ranks already, so those never change.
        """
        ranked, nodes, taken = self._lists["worker"].ranked, dict[str, int](), defaultdict[str, set[int]](set)
        for ranks in (member.node_ranks for member in ranked if member.node_ranks):
            nodes.setdefault(ranks.host, ranks.node_rank)
            taken[ranks.host].add(ranks.local_rank)
        free_nodes = _free(set(nodes.values()))
        free_on = {host: _free(taken[host]) for host in {member.info.host for member in ranked}}
        for member in (m for m in ranked if not m.node_ranks):
            if (host := member.info.host) not in nodes:
                nodes[host] = next(free_nodes)
            member.node_ranks = NodeRanks(host, nodes[host], next(free_on[host]))
            self.updated(member)


def _free(taken: set[int]) -> Iterator[int]:
    return (number for number in count() if number not in taken)


def _group(groups: Mapping[str, G], name: str) -> G | None:
    group, _, index = name.rpartition("-")
    return groups.get(group) if index.isdecimal() else None
