"""The coordinator's commands to the servers. Servers poll for them, so the coordinator only ever replies."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from heteps.optimizers.rule import RuleSpec
from heteps.optimizers.staleness import Clock
from heteps.protocol.layout import Variable
from heteps.protocol.messages.base import Ack, Count, Message, Range
from heteps.protocol.messages.members import Report, Tally
from heteps.tables.spec import Table

CommandId = tuple[int, int]  # the coordinator's term, and a number that grows within it
Marks = dict[str, tuple[int, int]]  # the last push of each worker's incarnation, and the last "round" of sync mode


class AppliedState(Struct):
    """The positions of the latest epoch that one optimizer has applied at a shard. Checkpoints store it."""

    number: int = -1  # of the epoch
    examples: int = 0
    counted: int = 0  # towards the job's iterations
    positions: list[Range] = []
    inexact: int = 0  # examples that may not be those that their positions stand for
    carried: int = 0  # examples whose gradient a worker holds over to the next epoch, as Keras's accumulation does
    # In local mode a shard may be built from several that disagree. `positions` are then those that all of them had.
    tallied: list[Range] = []  # those that are in the counts and the metrics
    anywhere: list[Range] = []  # those that any had


class TableState(Struct):
    """A table at a shard, without its rows. Checkpoints store it."""

    time: float = 0.0  # in reference batches, over the table's whole life
    rows: int = 0
    scalars: list[float] = []


class ShardState(Struct):
    """A shard without its bytes. Checkpoints store it. A shard that is built from it starts empty fields afresh."""

    clocks: list[Clock] = []  # one for each optimizer
    applied: list[AppliedState] = []
    sequences: dict[str, int] = {}  # of each worker's last write that has no lease
    pushes: int = 0
    tallies: dict[str, Tally] = {}
    metrics: list[tuple[int, bytes]] = []  # the latest epoch, with its float64 sums
    scalars: list[list[float]] = []  # of each section's rule
    tables: dict[str, TableState] = {}


class ShardSpec(Struct):
    """All that a server needs to build one shard, but for the bytes that it fetches."""

    shard: int
    sections: list[tuple[RuleSpec, Range, int]]  # each with its rule, the shard's extent of it, and its optimizer
    clocks: list[Clock]  # to start with, unless the state has some
    state: ShardState = field(default_factory=ShardState)
    primary: bool = True
    buckets: Sequence[Range] = ()
    tables: Sequence[Table] = ()
    stored: Sequence[Table] = ()  # those that have rows to fetch, as they were declared when the rows were written


class FetchSource(Struct):
    """A place from which a server can fetch a part of the model: a paused shard, its snapshot, or a checkpoint."""

    address: str
    extents: Sequence[Range]
    buckets: Sequence[Range]
    plan: int = 0
    shard: int = 0
    snapshot: int | None = None
    checkpoint: str | None = None


class Fence(NamedTuple):
    """The incarnations whose requests a server refuses: all up to a number, but for those that are live."""

    up_to: int = 0
    live: Sequence[int] = ()


class Primary(NamedTuple):
    """A shard that a server is to serve to the workers."""

    shard: int
    backup: str | None  # its address
    room: int | None  # the bytes that its rows may take


class BuildShards(Struct, tag=True):
    """A command to build shards beside the old ones, whose place they take when a plan of their generation opens."""

    generation: int
    shards: list[ShardSpec]
    sources: Sequence[FetchSource]
    clear: bool = False  # drop the old shards first


class OpenPlan(Struct, tag=True):
    """A command to serve under a new plan. It ends any pause of pushes, unless it says `paused`."""

    plan: int
    generation: int
    fence: Fence
    paused: bool
    primaries: list[Primary]
    backups: list[int]


class PausePushes(Struct, tag=True):
    """A command to hold pushes beyond some marks, and to report each shard's state."""

    allowed: Marks = {}
    cut: int = 0  # in local mode, a worker's changes pass until it has flushed for this cut


class ResumePushes(Struct, tag=True):
    """A command to take pushes again. With a number it first takes a snapshot, and without it drops the last one."""

    snapshot: int | None = None


class SettleEpoch(Struct, tag=True):
    """A command to fence lost workers, and then report what each shard has applied of an epoch."""

    epoch: int
    fence: Fence


class WriteCheckpoint(Struct, tag=True):
    """A command to write a checkpoint from the shards' snapshots. `CheckpointWritten` follows when that is over."""

    snapshot: int
    state: bytes
    variables: list[Variable]
    tables: list[tuple[Table, int]]  # each with the number of its rows
    sources: list[FetchSource]
    retain: int | None = None  # the number of the model, if this is its last checkpoint, which is to be kept


class LoadCheckpoint(Struct, tag=True):
    """A command to open the newest good checkpoint, or an earlier model's last, for the servers to fetch from."""

    folder: str
    model: int | None = None


class Ping(Struct, tag=True):
    """A command that does nothing. Its result shows that the server is alive, and brings fresh statistics."""


class Stop(Struct, tag=True):
    """A command to leave: the job has ended, or the server is drained."""


Command = (
    BuildShards | OpenPlan | PausePushes | ResumePushes | SettleEpoch | WriteCheckpoint | LoadCheckpoint | Ping | Stop
)


class PausedShard(Struct):
    """One shard's result of `PausePushes`."""

    shard: int
    state: ShardState
    marks: Marks
    in_round: bool
    uploads: Marks = {}  # the pushes that are arriving, or have arrived and are held
    arrived: float = 0.0  # the bytes that its server has received so far


class EpochReport(Struct):
    """One shard's result of `SettleEpoch`."""

    shard: int
    applied: AppliedState
    metrics: bytes | None


class LoadedCheckpoint(Struct):
    """The result of `LoadCheckpoint`."""

    name: str
    state: bytes


class CommandResult(Struct, omit_defaults=True):
    """What has come of a command."""

    error: str | None = None
    paused: list[PausedShard] = []
    reports: list[EpochReport] = []
    checkpoint: LoadedCheckpoint | None = None


class IssuedCommand(Struct):
    """The reply to `PollCommand`. A server gets it again until it has sent the result."""

    id: CommandId
    command: Command


class PollCommand(Report[IssuedCommand]):
    """A server's request for its next command, with the result of the last one if that is ready."""

    done: tuple[CommandId, CommandResult] | None = None


class CheckpointWritten(Message[Ack]):
    """A server's news that a checkpoint is on the disk, or why it is not."""

    snapshot: Count
    error: str | None
    locked: bool = False  # whether the error is that another server holds the folder
