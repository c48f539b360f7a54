"""The requests of local mode, and those with which a job measures its links and chooses its mode."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from heteps.protocol.messages.base import Ack, Amount, Count, Message, Text
from heteps.protocol.rounding import Bits

Share = Annotated[float, Meta(ge=0, le=1)]
Workers = Annotated[float, Meta(ge=1, le=1e9)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Chosen = Literal["async", "local"]

MOST_MEASURED = 4  # servers that one worker measures its links to


class Pace(NamedTuple):
    """How fast a worker trains by itself, and how long its link needs for a round."""

    step_seconds: Annotated[float, Meta(ge=1e-9, le=1e9)]
    examples: Annotated[float, Meta(ge=1e-9, le=1e18)]  # of a step
    round_seconds: Seconds


class Fleet(NamedTuple):
    """What a worker in local mode needs to know of the others."""

    share: Share = 1.0  # its part of the live workers' examples a second
    workers: Workers = 1.0  # their effective number: 1 over the sum of the squares of their shares
    step_seconds: Seconds = 0.0  # of the fastest. 0 until a step has been timed
    cut: Count = 0  # the number of a consistent cut that waits for every worker's flush, or 0


class Trained(NamedTuple):
    """Consecutive positions of one lease, whose steps a change holds."""

    start: Count
    stop: Count
    examples: Count
    counted: Count  # the positions that count towards the job's iterations
    inexact: Count  # the examples that stand in for others, or that some shard has had before
    metrics: bytes  # float64 values to add to the epoch's sums. Only the first shard gets them


class Changed(Struct, array_like=True):
    """The reply to `PushChange`."""

    clock: int
    staleness: float
    counted: int  # the examples of this epoch that count towards the job's iterations
    pushes: int
    replied: bool  # whether its buffers hold weights. If not, the worker is to ask for exact ones next


class PushChange(Message[Changed]):
    """How far one worker's steps have moved its weights in one shard, since its last push there.

    It has a buffer for each section that is pushed, and so has the reply. Only those of the outer rule are rounded.
    """

    sequence: Count  # the worker's steps when it read the weights. It identifies the push
    cut: Count  # the last one that the worker had flushed for by then
    share: Share
    workers: Workers
    examples: Count
    step_examples: Count  # how far it moves the shard's clock
    pulled_at: Count  # that clock at the worker's last reply
    bits: Bits
    reply: Literal["none", "exact", "rounded"]  # the weights themselves, or their difference from the base
    base: Count = 0  # the fingerprint of the worker's base with this change, if it wants a rounded reply
    epoch: Count | None = None
    trained: Sequence[Trained] = ()


class GetSequence(Message[int]):
    """A worker's request after a move, for the `sequence` of its last change that one of the old shards had, or 0."""

    old_shard: Count


def old_shard_key(worker: str, shard: int) -> str:
    """The key in a shard's `sequences` for what one old shard had of a worker that had not flushed for a move."""
    return f"shard {shard} {worker}"


class Probe(Message[Ack]):
    """A request that only carries bytes there and back, so that its sender can time the link."""


class LinkSpeed(NamedTuple):
    """What a worker has measured of its link to a server that it shares no memory with."""

    rate: Annotated[float, Meta(ge=1, le=1e18)]  # bytes a second
    round_trip: Seconds
    loopback: bool  # whether it stays on the worker's machine


class Measurement(Struct):
    """What one worker brings to the choice of a mode."""

    size: Count  # the bytes of weights that are exchanged
    links: dict[Text, LinkSpeed]  # by the server's address
    step_seconds: Amount = 0.0  # 0 if no step was timed
    required: Chosen | None = None  # the only mode that suits the script
    because: str = ""  # why, unless the script has named it


class Choice(Struct):
    """The mode of the model that one collective is to declare. With no `mode`, the workers are to measure now."""

    collective: Count
    mode: Chosen | None = None
    reason: str = ""  # a sentence for the user. Empty if the script has named the mode


class ChooseMode(Message[Choice]):
    """A worker's request for the mode of the next model. It is no collective itself, so checkpoints do not store it."""

    collective: Count
    measurement: Measurement | None = None
