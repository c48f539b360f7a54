"""Requests with which workers divide an epoch: leases, and the batches of a custom loop.

Checkpoints store `EpochResult`. See `heteps.coordinator.saved_job` before changing it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from heteps.protocol.messages.base import Amount, Count, Message, Range


class Lease(Struct, tag=True):
    """A range of positions in an epoch's order, which one worker is to train on.

    An empty one tells a worker that holds unpushed batches that no more come for it.
    """

    range: Range
    batch: int  # the worker's batch size
    pull: bool = False  # whether the worker needs newer weights first
    round: Range | None = None  # the reference batch that it is a part of, in sync mode
    lone: bool = False  # one worker at the reference batch: even a short batch takes a full step, as in Keras
    counted: int = 0  # the examples that count towards the job's iterations, when the shards last said
    uneven: bool = False  # some shards have it already, so no push may cover both it and other positions
    give_up: bool = False  # in local mode: the worker is to leave the rest of its file to a faster one that is idle


class EpochResult(Struct, tag=True):
    """What the shards have applied of an epoch that is over."""

    examples: int
    examples_by_shard: list[int]
    counted: int
    metrics: bytes | None
    stopped: bool  # by a worker, before the end of the data
    ran_out: bool  # the data has ended before the signature said
    inexact: int = 0  # examples that have stood in for others, at the shard that has the most


class Superseded(EpochResult, tag=True):
    """The result of an epoch, for a worker that is catching up: a later epoch of the same model has started."""


class Reach(NamedTuple):
    """How far a worker's data can go back, which decides whether it may take over another's lease."""

    kept: Count = 0  # the first position that it has at hand
    reopens: bool = True  # whether it finds the same examples before that, by reading from the start again


class RequestLease(Message[Lease | EpochResult | Superseded]):
    """A worker's request for more examples, which ends its last lease. A repeated one gets the same lease."""

    epoch: Count
    sequence: Count
    batches: Count  # the most that the worker wants
    stop: bool = False  # ends the epoch for every worker
    end: Count | None = None  # where the worker has found the end of the data
    seen: Count = 0  # the examples that the worker's weights are known to hold
    batch: Count = 0  # the size of the steps that `seconds` has timed
    seconds: Sequence[Amount] = ()
    first: bool = False  # whether those are the worker's first, which may include compiling
    rest: Count | None = None  # where it is in a file that it has not finished. It gets the rest of that again
    held: Sequence[Range] = ()  # what it keeps of its earlier leases, since not every shard has that yet
    reach: Reach = Reach()
    queued: Count = 0  # the steps that it has yet to make of those. A worker in local mode asks ahead


class Drawn(NamedTuple):
    """The reply to `Draw`."""

    batch: int
    again: bool  # another worker has had this batch, so its push is to be dropped


class Draw(Message[Drawn]):
    """A custom loop's request for the number of its next batch. A repeated one gets the same number."""

    stream: Count
    sequence: Count
