"""A job's members: who is in it, who is missing or lost, each worker's rank, and who is chief."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct, structs

from heteps.config import devices
from heteps.config.cluster import Cluster, Group, ServerGroup, WorkerGroup
from heteps.config.deadlines import DelayEstimate
from heteps.coordinator.placement.dense import FIRST_GPU, Capacity
from heteps.errors import HetepsError, NeedsGpu, suggestion
from heteps.protocol.messages.commands import Fence
from heteps.protocol.messages.members import MemberInfo, Position, Role, Statistics

G = TypeVar("G")


class NodeRanks(NamedTuple):
    """A worker's node, the rank of that node, and the worker's rank on it."""

    host: str
    node_rank: int
    local_rank: int


class Member(Struct, dict=True, eq=False):
    """One process of a job, known by its instance id. The fields are recorded, and the other attributes are not.

    Its incarnation is a fencing number: it gets a new one whenever what it has in flight must not arrive.
    """

    name: str
    incarnation: int  # unique in the job
    info: MemberInfo
    state: Literal["joined", "draining", "lost", "left"] = "joined"  # one that is lost may come back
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

    def add(self, member: Member) -> Member:
        """Store a member. It takes the rank and counts of any old one of its name, and on that node its local rank."""
        if old := self.members.get(member.name):
            self._by_id.pop(old.info.instance_id, None)
            member.rank, member.stale, member.not_finite = old.rank, old.stale, old.refused_not_finite
            if old.node_ranks and old.node_ranks.host == member.info.host:
                member.node_ranks = old.node_ranks
        self.members[member.name] = self._by_id[member.info.instance_id] = member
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
        member.incarnation, member.state = self.incarnations, "joined"
        if not keep_steps:
            member.valid_from = member.incarnation

    def lose(self, member: Member) -> None:
        """Mark a member as lost. Before the job starts, its place is simply free again."""
        member.state = "lost"
        if not self.started:
            del self.members[member.name], self._by_id[member.info.instance_id]

    def excuse(self, name: str) -> Member:
        """Stop waiting for a worker whose process has ended for good, perhaps without ever joining."""
        self.expected.pop(name, None)
        member = self.members.setdefault(name, Member(name, 0, MemberInfo("worker"), "left"))
        self._rank()
        return member

    def find(self, instance_id: str | None) -> Member | None:
        return self._by_id.get(instance_id) if instance_id else None

    def name_for(self, role: Role, asked: str | None) -> str:
        """A member with no name takes one that is missing, else that of one that is lost, else a new one."""
        first = self._first[role]
        if not asked:
            lost = (member.name for member in self.of(role) if member.state == "lost")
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

    def of(self, role: Role) -> list[Member]:
        """The members of one role, in the cluster file's order and then in order of arrival."""
        names = dict.fromkeys([*self._first[role], *self.members])
        return [member for name in names if (member := self.members.get(name)) and member.info.role == role]

    def servers(self) -> list[Member]:
        return [member for member in self.members.values() if member.info.role == "server" and member.live]

    def available_servers(self) -> list[Member]:
        """The servers that a new plan may use."""
        return [server for server in self.of("server") if server.state == "joined"]

    def workers(self) -> list[Member]:
        """The live workers, by rank."""
        live = (member for member in self.members.values() if member.info.role == "worker" and member.live)
        return sorted(live, key=lambda member: member.rank or 0)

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
        size = len(self._rank_nodes())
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
        self.started = not self.missing()
        if self.started:
            workers = [member for member in self.of("worker") if member.live or member.rank is not None]
            unranked = [member for member in workers if member.rank is None]
            nodes = {host: index for index, host in enumerate(dict.fromkeys(m.info.host for m in unranked))}
            unranked.sort(key=lambda member: (nodes[member.info.host], devices.precedence(member.info.devices)))
            for rank, member in enumerate(unranked, len(workers) - len(unranked)):
                member.rank = rank
            self._rank_nodes()

    def _rank_nodes(self) -> list[Member]:
        """Give the lowest free node and local ranks to workers that are new or have moved. Returns all ranked workers.

        The others have read their ranks already, so those never change.
        """
        ranked = sorted((m for m in self.members.values() if m.rank is not None), key=lambda m: m.rank or 0)
        taken = [member.node_ranks for member in ranked if member.node_ranks]
        for member in (m for m in ranked if not m.node_ranks):
            here = [ranks for ranks in taken if ranks.host == member.info.host]
            node_rank = here[0].node_rank if here else _lowest_free({ranks.node_rank for ranks in taken})
            local_rank = _lowest_free({ranks.local_rank for ranks in here})
            member.node_ranks = NodeRanks(member.info.host, node_rank, local_rank)
            taken.append(member.node_ranks)
        return ranked


def _lowest_free(taken: set[int]) -> int:
    return next(number for number in count() if number not in taken)


def _group(groups: Mapping[str, G], name: str) -> G | None:
    group, _, index = name.rpartition("-")
    return groups.get(group) if index.isdecimal() else None
