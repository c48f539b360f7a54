"""Who is in the job, who is missing, and each worker's rank."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from heteps.cluster import Cluster, ServerGroup, WorkerGroup
from heteps.errors import HetepsError, suggestion
from heteps.message import Header
from heteps.placement import Capacity


@dataclass
class Member:
    name: str
    role: str
    incarnation: int  # unique in the job; a replacement has the same name and a new one
    joined: Header  # the request that it joined with
    seen: float
    live: bool = True
    told: bool = False  # it has heard that the job failed
    call: int = -1  # the last job-wide call that it has reached
    statistics: Header = field(default_factory=dict)


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class Membership:
    def __init__(self, cluster: Cluster) -> None:
        self.members: dict[str, Member] = {}
        self.fenced: list[int] = []
        self.ranks: dict[str, int] = {}
        self.joins = 0
        self._servers, self._workers = cluster.server_members, cluster.worker_members
        # Where a cluster is only counts, names carry no settings, and any name may take a place.
        self._any_name = cluster == Cluster.of(len(self._servers), len(self._workers))
        self._by_token: dict[str, Member] = {}
        self._chief: Member | None = None

    def join(self, request: Header, now: float) -> Member:
        if known := self.with_token(request["token"]):
            return known
        role = request["role"]
        name = request["name"] or self._free_name(role)
        if request["name"] and not self._any_name and name not in self._expected(role):
            raise HetepsError(f"The cluster has no {role} '{name}'. {suggestion(name, self._expected(role))}")
        if old := self.members.get(name):
            if "server" in (role, old.role):
                raise HetepsError(f"The job already has a {old.role} '{name}'. Give this {role} another name.")
            self.leave(old)
        self.joins += 1
        member = self.members[name] = Member(name, role, self.joins, request, now)
        self._by_token[request["token"]] = member
        self._rank()
        return member

    def with_token(self, token: str) -> Member | None:
        return self._by_token.get(token)

    def excuse(self, name: str, now: float) -> None:
        """A worker's process has ended well, perhaps without ever joining. Nobody waits for it."""
        self.leave(self.members.setdefault(name, Member(name, "worker", 0, {}, now)))
        self._rank()

    def leave(self, member: Member) -> None:
        if member.live and member.role == "worker":
            self.fenced.append(member.incarnation)
        member.live = False

    def find(self, request: Header) -> Member:
        member = self.members.get(request["name"])
        if member is None:
            raise HetepsError(f"{request['name']} is no member of the job at this address. Start it again.")
        if member.incarnation != request["incarnation"]:
            raise HetepsError(f"Another process has joined as {member.name}, and has replaced this one.")
        return member

    def missing(self) -> list[str]:
        names = []
        for role in ("server", "worker"):
            expected = self._expected(role)
            stand_ins = sum(m.name not in expected for m in self.of(role)) if self._any_name else 0
            names += [name for name in expected if name not in self.members][stand_ins:]
        return names

    def of(self, role: str) -> list[Member]:
        """In the cluster file's order, then in order of arrival."""
        names = dict.fromkeys([*self._expected(role), *self.members])
        return [member for name in names if (member := self.members.get(name)) and member.role == role]

    def live_workers(self) -> list[Member]:
        return [member for member in self.members.values() if member.live and member.role == "worker"]

    def chief(self) -> Member | None:
        """It keeps the duty while it lives. Then the duty goes to a worker that is furthest along."""
        if not (self._chief and self._chief.live):
            self._chief = min(self.live_workers(), key=lambda m: (-m.call, self.ranks[m.name]), default=None)
        return self._chief

    def position(self, member: Member) -> Header:
        hosts = {name: self.members[name].joined.get("host") for name in self.ranks}
        host = hosts[member.name]
        return {
            "rank": self.ranks[member.name],
            "local_rank": [name for name in hosts if hosts[name] == host].index(member.name),
            "node_rank": list(dict.fromkeys(hosts.values())).index(host),
            "world_size": len(self.ranks),
        }

    def groups(self) -> dict[str, WorkerGroup]:
        """The settings of every worker that has joined."""
        return {name: self._workers.get(name) or WorkerGroup() for name in self.ranks}

    def capacities(self) -> list[Capacity]:
        workers = Counter(member.joined["host"] for member in self.live_workers())
        hosts = {member.joined["host"] for member in self.members.values() if member.live}
        capacities = []
        for server in self.of("server"):
            own, group = server.joined, self._servers.get(server.name) or ServerGroup()
            capacities.append(
                Capacity(
                    server.name,
                    memory=own["memory"] or group.memory or own["machine_memory"],
                    bandwidth=own["bandwidth"] or group.bandwidth,
                    share=own["share"] or group.share,
                    # A job on one machine uses no network card: it stands in for the cluster declared.
                    local_workers=workers[own["host"]] if len(hosts) > 1 else 0,
                )
            )
        return capacities

    def _expected(self, role: str) -> Mapping[str, object]:
        return self._servers if role == "server" else self._workers

    def _free_name(self, role: str) -> str:
        spare = (f"{role}-{index}" for index in range(len(self.members) + 1))
        return next(name for name in (*self._expected(role), *spare) if name not in self.members)

    def _rank(self) -> None:
        """Ranks are fixed once everyone is here, grouped by machine. A latecomer takes the next one."""
        if self.ranks or not self.missing():
            workers = [member for member in self.of("worker") if member.live]
            hosts = list(dict.fromkeys(member.joined["host"] for member in workers))
            for member in sorted(workers, key=lambda m: hosts.index(m.joined["host"])):
                self.ranks.setdefault(member.name, len(self.ranks))
