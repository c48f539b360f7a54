"""Requests about a job's membership and state: from its members, and from programs that watch or manage it."""

import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from heteps.protocol.messages.base import Ack, Amount, Count, Logs, Message, R, Range, Text
from heteps.protocol.messages.local import Fleet, Pace
from heteps.protocol.messages.training import ModelSignature
from heteps.protocol.status import Status
from heteps.tables.spec import Table

Role = Literal["server", "worker"]


class MemberInfo(Struct, frozen=True):
    """What a process says of itself when it joins. A server's capacity, where it is None, comes from its group."""

    role: Role
    name: str | None = None
    instance_id: Text = ""
    pid: Count | None = None
    host: str = ""
    devices: dict[str, list[str]] = {}  # a worker's accelerators. The fields below are a server's
    address: str = ""
    machine_memory: Count = 0
    memory: Count | None = None
    bandwidth: Amount | None = None
    share: Amount | None = None
    device: str | None = None
    gpu_memory: Count | None = None
    blocks: Count | None = None  # of its pool: its HETEPS_BUFFERS


class Tally(NamedTuple):
    """The pushes of one worker that a shard has applied."""

    examples: int = 0
    pushes: int = 0
    staleness_sum: float = 0.0
    staleness_max: float = 0.0


class TableUsage(Struct):
    """The rows that one shard holds."""

    buckets: Count
    bytes: Count
    rows: dict[str, Count]  # by table


class Statistics(Struct, omit_defaults=True):
    """A member's counters, which go along with its periodic requests."""

    pushes: Count = 0  # of the whole job, as far as this member knows
    not_finite: Count = 0  # gradients that it has refused
    meter: dict[str, Amount] = {}  # sums that only grow, and the time `at` which they held
    activity: Count = 0  # of a worker. While it grows, those who wait for this worker go on waiting
    logs: Logs = {}
    links: dict[str, str] = {}  # the kind of each, by server
    pace: Pace | None = None  # in local mode, once it has timed a step
    flushed: Count = 0  # the last cut that it has flushed for
    plan: Count = 0  # of a server, as are the fields below
    bytes: Count = 0
    table_bytes: Count = 0
    tables: list[TableUsage] = []
    progress: list[tuple[int, Count]] = []  # each shard's epoch, and the examples that it has applied of that
    culprit: str = ""  # the last worker whose gradient was not finite
    stuck_backups: list[Count] = []  # the shards whose backup has long been silent
    tallies: dict[str, Tally] | None = None  # by worker, from the server of the first shard


class Report(Message[R]):
    """A member's request that also carries its statistics."""

    statistics: Statistics | None


class ServerList(Struct):
    """A reply that also says where the job's servers are, so that the sender can find the next coordinator."""

    addresses: list[str]  # none, if the sender knows them


def checksum_of(addresses: list[str]) -> int:
    return zlib.crc32(" ".join(addresses).encode())


class Position(NamedTuple):
    """A worker's ranks."""

    rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    world_size: int = 1


class Joined(ServerList):
    """The reply to `Join`: the member's place in the job, and the job's settings that it needs."""

    job: str
    name: str
    incarnation: int
    silence: float
    copies: int
    device: str  # that a server is to use
    position: Position
    is_chief: bool
    valid_from: int  # as in the coordinator's `Member`


class Join(Report[Joined]):
    """A request to join, which is answered once the job has started. A member that is fenced sends it again."""

    info: MemberInfo
    pushed: bool = False  # whether a worker has pushed since it last joined


class Heard(ServerList):
    """The reply to `Heartbeat`."""

    chief: int | None  # the worker's incarnation, if it is the chief
    fleet: Fleet | None = None  # in local mode


class Heartbeat(Report[Heard]):
    """A worker's sign of life."""

    servers: int = 0  # the checksum of the addresses that it knows


class Leave(Report[Ack]):
    """A member's last request, when its work is done."""

    declined: bool = False  # the script has passed over what a chief does, before this worker became one


class Resign(Report[Ack]):
    """A worker's last request, when the others are to go on without it."""

    reason: str


class Fail(Report[Ack]):
    """A member's last request, which ends the job with an error."""

    reason: str


class ShardAddress(Struct):
    """Where a worker finds one shard, and which bytes and rows that has."""

    server: str
    address: str
    extents: Sequence[Range]
    buckets: Sequence[Range]


class RoutingTable(Struct):
    """The reply to `GetRoutes`: the part of the plan that a worker needs."""

    plan: int
    model: int
    shards: list[ShardAddress]
    progress: int
    retained: list[int]  # the earlier models whose weights `FetchRetained` can give
    origin: int  # as in the coordinator's `Plan`


class GetRoutes(Message[RoutingTable]):
    """A worker's request for the current plan."""


class ModelView(Struct):
    """The reply to `GetModel`."""

    job: str
    model: int
    signature: ModelSignature | None  # None for a sender that has it already
    tables: list[Table]
    ready: bool  # whether the servers hold its weights
    epochs: int  # that the job has finished
    progress: int


class GetModel(Message[ModelView]):
    """An evaluator's request for the model that the job trains now."""

    known: int


class StatusReply(ServerList):
    """The reply to `GetStatus`."""

    job: str
    status: Status


class GetStatus(Message[StatusReply]):
    """A request for the job's status."""

    epochs_from: Count = 0
    history: bool = False


class GetCluster(Message[str]):
    """A request for the job's cluster file, from a process that finds its name in there."""


class GetSeed(Message[int]):
    """A launcher's request for the seed that the job's workers are to start with."""


class Exited(Message[Ack]):
    """A launcher's news that a worker's process has ended well, perhaps without ever joining."""

    name: str


class Died(Message[Ack]):
    """A launcher's news that a member's process has died, and whether it is started again."""

    name: str
    role: Role
    pid: Count | None
    restart: bool


class Abort(Message[Ack]):
    """A launcher's request to end the job with an error."""

    reason: str


class Save(Message[Ack]):
    """A request for a checkpoint, which is answered when that is over. A repeated one has the same key."""

    key: str


class Drain(Message[str]):
    """A request to move a server's shards to the others. It is answered, with the server's name, once that has left."""

    name: str | None = None
    instance_id: str | None = None
    force: bool = False  # even if that leaves too few servers for --copies 2
