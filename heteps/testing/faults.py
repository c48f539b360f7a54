"""Faults: as a user describes them, as they are aimed at a cluster's members, and as they fire in a job."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import NamedTuple

from heteps.config.arguments import number, whole
from heteps.config.cluster import Cluster
from heteps.errors import HetepsError, suggestion
from heteps.protocol.messages import commands, leases, local, members, raft, shards, training
from heteps.testing.groups import by_group, group_of, members_named
from heteps.testing.loop import EventLoop, Process
from heteps.testing.network import Fate

_OF_MESSAGES = ("member", "peer", "at", "seconds", "chance", "times", "op")
_SETTINGS = {
    "drop": _OF_MESSAGES,
    "duplicate": (*_OF_MESSAGES, "by"),
    "delay": (*_OF_MESSAGES, "by"),
    "partition": ("member", "peer", "at", "seconds"),
    "pause": ("member", "at", "seconds"),
    "kill": ("member", "at"),
    "join": ("member", "at"),
    "drain": ("member", "at"),
}
_OPERATIONS: dict[str, tuple[type, ...]] = {  # the names that a fault's `op` may have, with the requests that they mean
    "push": (shards.Push, local.PushChange),
    **{"pull": (shards.Pull,), "assign": (shards.Assign,), "copy": (shards.Replicate,)},
    **{"fetch": (shards.Fetch, shards.FetchCheckpoint), "locate": (raft.Locate,), "join": (members.Join,)},
    **{"heartbeat": (members.Heartbeat,), "routes": (members.GetRoutes,), "call": (training.Arrive,)},
    **{"finish": (training.FinishTask,), "lease": (leases.RequestLease,), "leave": (members.Leave,)},
    **{"resign": (members.Resign,), "fail": (members.Fail,), "orders": (commands.PollCommand,)},
    **{"follow": (raft.Follow,), "vote": (raft.RequestVote,), "drain": (members.Drain,), "save": (members.Save,)},
}
_NEEDED = {"delay": "by"} | dict.fromkeys(("partition", "pause", "kill", "join", "drain"), "member")


@dataclass(frozen=True)
class Fault:
    """Something that goes wrong from `at`, for `seconds` or for good. Times are in virtual seconds.

    drop       A request or a reply is lost, and its caller soon sees a broken link.
    duplicate  A request arrives again, up to `by` seconds later.
    delay      A request or a reply is up to `by` seconds late, so that others overtake it.
    partition  Nothing passes between `member` and `peer` until it ends.
    pause      `member` stands still, and its messages wait.
    kill       `member` dies at once.
    join       `member` starts: a killed one again, or a new one of a group, named `<group>-<index>`.
    drain      `member` is told to stop, as by SIGTERM: a server hands over its shards, and a worker its lease.

    `member` and `peer` are each a member, a group, or a list of those. With no `peer`, it is everyone else.
    The first three kinds hit each message between the two with a `chance`, at most so many `times`, and with
    `op` only those of that operation, such as "push" or "lease", or of a list of operations.
    """

    kind: str
    member: str | Sequence[str] | None = None
    _: KW_ONLY
    peer: str | Sequence[str] | None = None
    at: float = 0.0
    seconds: float | None = None
    chance: float = 1.0
    times: int | None = None
    op: str | Sequence[str] | None = None
    by: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _SETTINGS:
            raise HetepsError(f"There is no fault {self.kind!r}. {suggestion(str(self.kind), _SETTINGS)}")
        what, known = f"a {self.kind} fault", _SETTINGS[self.kind]
        for field in fields(self)[1:]:
            if field.name not in known and getattr(self, field.name) != field.default:
                raise HetepsError(f"`{field.name}` does not apply to {what}. It takes: {', '.join(known)}.")
        if (needed := _NEEDED.get(self.kind)) and getattr(self, needed) is None:
            raise HetepsError(f"Give {what} its `{needed}`.")
        if self.peer is not None and self.member is None:
            raise HetepsError(f"`peer` of {what} needs a `member` at the other end.")
        for key in ("member", "peer", "op"):
            given = getattr(self, key)
            if isinstance(given, list | tuple) and given and all(isinstance(name, str) for name in given):
                object.__setattr__(self, key, tuple(given))
            elif not isinstance(given, str | None):
                raise HetepsError(f"`{key}` of {what} must be a name or a list of names, not {given!r}.")
        for operation in _names(self.op):
            if operation not in _OPERATIONS:
                raise HetepsError(f"No message has the operation {operation!r}. {suggestion(operation, _OPERATIONS)}")
        number(f"`at` of {what}", self.at)
        number(f"`chance` of {what}", self.chance, positive=True, most=1)
        for key in ("seconds", "by"):
            if getattr(self, key) is not None:
                number(f"`{key}` of {what}", getattr(self, key), positive=True)
        if self.times is not None:
            whole(f"`times` of {what}", self.times)


def _names(given: str | Sequence[str] | None) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or ()


class Aimed(NamedTuple):
    """A fault with the members that it hits."""

    fault: Fault
    members: dict[str, None]  # in order. Empty means anyone
    peers: dict[str, None]

    @property
    def end(self) -> float:
        return self.fault.at + (self.fault.seconds or math.inf)

    def between(self, one: str, other: str) -> bool:
        if not self.members:
            return True
        if self.peers:
            return (one in self.members and other in self.peers) or (other in self.members and one in self.peers)
        return (one in self.members) != (other in self.members)


class Schedule:
    """The faults of a job, checked against its cluster. `servers` and `workers` include those that join later."""

    def __init__(self, cluster: Cluster, faults: Iterable[Fault]) -> None:
        given = list(faults) if isinstance(faults, Iterable) else None
        if given is None or not all(isinstance(fault, Fault) for fault in given):
            raise HetepsError("Give `faults` as a list of heteps.testing.Fault.")
        if twice := [fault for fault, count in Counter(given).items() if count > 1]:
            raise HetepsError(f"A {twice[0].kind} fault is given twice, and both would share one count. Keep one.")
        self.servers, self.workers = dict.fromkeys(cluster.server_members), dict.fromkeys(cluster.worker_members)
        running = {*self.servers, *self.workers}
        for name in (name for fault in given if fault.kind == "join" for name in _names(fault.member)):
            if name.rpartition("-")[2].isdecimal() and group_of(name) in (*cluster.servers, *cluster.workers):
                (self.servers if group_of(name) in cluster.servers else self.workers).setdefault(name)
        groups = by_group([*cluster.servers, *cluster.workers], self.servers | self.workers)
        self._groups = {group: members for group, members in groups.items() if members}
        given.sort(key=lambda fault: fault.at)
        self.faults = [Aimed(f, self._aim(f, _names(f.member)), self._aim(f, _names(f.peer))) for f in given]
        for fault, targets, peers in self.faults:
            if both := [name for name in targets if name in peers]:
                raise HetepsError(f"{both[0]} is both `member` and `peer` of a {fault.kind} fault. Choose one side.")
            if fault.kind == "join":
                if there := [name for name in targets if name in running]:
                    raise HetepsError(
                        f"{there[0]} cannot join at {fault.at:g} s: it is running. Kill it first, or name a new member."
                    )
                running.update(targets)
            elif fault.kind in ("kill", "pause", "drain") and running.isdisjoint(targets):
                raise HetepsError(
                    f"{next(iter(targets))} is not running at {fault.at:g} s, so no {fault.kind} hits it."
                )
            elif fault.kind in ("kill", "drain"):
                running.difference_update(targets)

    def _aim(self, fault: Fault, given: Iterable[str]) -> dict[str, None]:
        return {member: None for name in given for member in members_named(f"A {fault.kind} fault", name, self._groups)}


class Injector:
    """The source of a job's faults, which counts how often each has fired: the messages or members that it has hit.

    `processes` are the latest of each member, and `start` makes another.
    """

    def __init__(
        self,
        loop: EventLoop,
        faults: Sequence[Aimed],
        randomness: random.Random,
        processes: Mapping[str, Process],
        start: Callable[[str], object],
    ) -> None:
        self.fired = {aimed.fault: 0 for aimed in faults}
        self._loop, self._random, self._processes, self._start = loop, randomness, processes, start
        self._of_messages = [aimed for aimed in faults if aimed.fault.kind in ("drop", "duplicate", "delay")]
        self._partitions = [aimed for aimed in faults if aimed.fault.kind == "partition"]
        for aimed in faults:
            if aimed.fault.kind in ("pause", "kill", "join", "drain"):
                loop.at(aimed.fault.at, self._hit_members, aimed)

    def fate(self, sender: str, receiver: str, message: object, *, reply: bool) -> Fate | None:
        lost, late, duplicates = False, 0.0, []
        for aimed in self._of_messages:
            fault = aimed.fault
            if (
                fault.at <= self._loop.now < aimed.end
                and (fault.op is None or any(isinstance(message, _OPERATIONS[op]) for op in _names(fault.op)))
                and self.fired[fault] != fault.times
                and not (reply and fault.kind == "duplicate")
                and aimed.between(sender, receiver)
                and self._random.random() < fault.chance
            ):
                self.fired[fault] += 1
                if fault.kind == "drop":
                    lost = True
                elif fault.kind == "delay":
                    late += self._random.uniform(0, fault.by or 0)
                else:
                    duplicates.append(self._random.uniform(0, fault.by or 0))
        return Fate(lost, late, duplicates)

    def holds(self, sender: str, receiver: str, release: Callable[[], None]) -> bool:
        for aimed in self._partitions:
            if aimed.fault.at <= self._loop.now < aimed.end and aimed.between(sender, receiver):
                self.fired[aimed.fault] += 1
                if aimed.end < math.inf:
                    self._loop.at(aimed.end, release)
                return True
        return False

    def _hit_members(self, aimed: Aimed) -> None:
        for name in aimed.members:
            process = self._processes.get(name)
            if aimed.fault.kind == "join":
                self._start(name)
            elif process is None or not process.alive:
                continue
            elif aimed.fault.kind == "kill":
                process.exit()
            elif aimed.fault.kind == "drain":
                process.do(process.terminate)
            else:
                process.pause()
                if aimed.end < math.inf:
                    self._loop.at(aimed.end, process.resume)
            self.fired[aimed.fault] += 1
