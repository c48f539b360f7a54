"""Requests that take the workers through their script together: the collectives.

Checkpoints store the signatures and payloads here. See `heteps.coordinator.saved_job` before changing one.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from heteps.protocol.layout import Variable
from heteps.protocol.messages.base import Ack, Amount, Count, Logs, Message
from heteps.tables.spec import Table

Batching = Literal["free", "given", "whole"]  # batches are resized by speed, only as a group asks, or never
ChiefTask = Literal["weights", "logs", "value"]  # the first writes to the shards


class Mode(Struct, frozen=True):
    """How far workers may drift apart, and what the servers do about stale pushes."""

    name: Literal["async", "bounded", "sync", "local", "auto"] = "async"  # a model is never declared with "auto"
    correction: str = "full"
    max_staleness: Amount | None = None  # in bounded mode, in reference batches


class ModelSignature(Struct, tag=True):
    """What must be equal on all workers when they declare a model."""

    variables: list[Variable]
    reference: Annotated[int, Meta(gt=0, le=1 << 62)]  # the batch size that the learning rate was chosen for
    mode: Mode = Mode()
    batches: Batching = "free"
    custom_loop: bool = False
    script: dict[str, Any] = {}  # further values, which the coordinator only compares


class EpochSignature(Struct, tag=True):
    """What must be equal on all workers when they start an epoch."""

    examples: Count | None  # positions to lease. None until a worker finds the end of the data
    epoch: Count  # as the script counts them
    epochs: Count | None = None
    shuffle: bool = True
    nominal: bool = False  # whether a position may hold no example
    unit: Count | None = None  # the positions of one file, if a lease is a file


class BarrierSignature(Struct, tag=True):
    """What must be equal on all workers when they wait for each other."""

    place: str | None = None  # in the script


class ValueSignature(Struct, tag=True):
    """What must be equal on all workers when they share a value of the script's."""

    operation: Literal["broadcast", "gather"]


Signature = ModelSignature | EpochSignature | BarrierSignature | ValueSignature


class Chunk(Struct, array_like=True):
    """The next bytes of one worker's encoded value. A long value takes several collectives, a chunk in each."""

    sender: str  # an instance id
    content: bytes
    last: bool


class Payload(Struct, omit_defaults=True):
    """The values that a worker brings to a collective, or that the chief's task ends with."""

    iterations: list[Count] = field(default_factory=lambda: [0])  # the updates that each optimizer has made
    steps: list[Count] = []  # likewise, with those that have only accumulated a gradient
    tables: list[Table] = []
    seed: Count = 0  # of an epoch's order
    listed: bool = False  # whether that is NumPy's shuffle at any length, as in the epochs of earlier releases
    fingerprint: int | None = None  # of the start of the data
    sample: bytes = b""  # with a model: the encoded fingerprint of the data and state that it is trained with
    stop: bool = False
    changed: bool = False  # whether the script has set the weights
    # Of an epoch's opening: it is called off if any worker says `changed`, or has another fingerprint than the chief.
    # The workers then come to agree in further collectives, and open the epoch again.
    tentative: bool = False
    learning_rates: list[float | None] = []  # of each optimizer, unless it has a schedule
    # With a model: its `fit` agrees on the weights, on each `rate` and on the logs in separate collectives, as it did
    # in the earlier release that has declared it.
    separate: bool = False
    rate: float | None = None
    logs: Logs | None = None
    sums: dict[str, list[float]] = {}
    means: dict[str, list[float]] = {}  # totals and counts, which are added up likewise, and become the epoch's logs
    chunk: Chunk | None = None
    everyone: bool = False  # whether it waits even for a straggler
    pushes: Count = 0  # of the whole job, as far as this worker knows
    described_rate: str = ""  # with a model: its learning rate or schedule, in words


class Broadcast(Struct, omit_defaults=True):
    """What every worker learns from a collective: the chief's payload, and a few values combined over all payloads."""

    chief: Payload = field(default_factory=Payload)
    stop: bool = False  # whether any worker's is set
    same_order: bool = True  # whether all fingerprints are equal
    sums: dict[str, list[float]] = {}
    means: dict[str, float] = {}
    epoch: int = 0  # that it starts, counted over the whole job
    called_off: bool = False  # whether it was a tentative opening that starts none
    chunks: list[Chunk] = []  # by rank
    pushes: int = 0  # the most
    rates: list[str] = []  # every `described_rate`


class Released(Struct):
    """The reply to `Arrive`, once every worker has. Only the chief gets it with no result, and is to do its task."""

    broadcast: Broadcast
    result: Payload | None
    is_chief: bool
    past: bool  # the job has gone beyond this collective, and the worker is catching up
    resumed: bool = False  # it was recorded by an earlier run, and comes from a checkpoint
    period: int = 0  # the collective so many numbers later is the same again,
    until: int = 0  # as long as its number is below this


class Arrive(Message[Released]):
    """A worker's arrival at a collective, which is known by its number in the script."""

    number: Count
    signature: Signature
    payload: Payload
    chief_task: ChiefTask | None = None


class GetChunks(Message[list[Chunk]]):
    """An evaluator's request for what the workers have shared in one of their collectives with a `ValueSignature`."""

    index: Count  # among those


class FinishTask(Message[Ack]):
    """The end of the chief's task in a collective, which releases the other workers."""

    number: Count
    result: Payload
