"""Gradient accumulation: batches count as applied only with the push that has their summed gradient."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from heteps.errors import NotFinite
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.base import Range
from heteps.protocol.messages.leases import Lease
from heteps.protocol.ranges import RangeSet
from heteps.workers.exchange import Covered, Exchange, Update
from heteps.workers.leases import Batch, Epoch


class Accumulator(ABC):
    """A learner's sum of gradients.

    The iteration that the learner's step is given says how many the sum has: that is its remainder by `steps`. The
    step that completes the sum stages it, divided by `steps`, and empties it. Any other returns no rate.
    """

    steps: int  # that make one update
    initial = 0  # the gradients that the sum has from earlier training

    @abstractmethod
    def flush(self, factor: float, iteration: int) -> Update:
        """Stage the sum as if this step completed it, but times `factor`, and empty it."""

    @abstractmethod
    def discard(self) -> None:
        """Empty the sum."""

    def stage_deltas(self) -> None:  # noqa: B027 (optional)
        """Stage what the steps since the last push have added to the variables that no optimizer trains."""


@dataclass
class _Unpushed:
    """The batches that a worker has computed since its last push."""

    last: Batch
    positions: RangeSet = field(default_factory=RangeSet)
    batches: int = 0
    examples: int = 0
    counted: int = 0
    inexact: int = 0
    metrics: bytes = b""

    def add(self, batch: Batch, update: Update) -> None:
        self.last, self.batches, self.examples = batch, self.batches + 1, self.examples + update.examples
        self.positions.add(batch.start, batch.stop)
        self.counted += batch.size * update.counts
        self.inexact += batch.inexact
        if self.metrics and update.metrics:
            self.metrics = (np.frombuffer(self.metrics, "<f8") + np.frombuffer(update.metrics, "<f8")).tobytes()
        else:
            self.metrics = self.metrics or update.metrics


class PartialSum:
    """The trainer's account of what is in an `Accumulator`, and of which batches are still to be pushed.

    The worker keeps the lease of those batches, so after a fault they are computed again like any others. A sum that
    cannot be completed is pushed as a smaller step, in which each example weighs as much as in a whole one.

    A job's only worker does as Keras does, and carries the sum over the end of an epoch. Its batches must then count as
    applied. So the shards keep the number of such examples, and report those that never arrive as inexact.
    """

    def __init__(self, exchange: Exchange, accumulator: Accumulator) -> None:
        self._exchange, self._accumulator = exchange, accumulator
        self._gradients = accumulator.initial
        self._size = self._largest = exchange.reference  # the positions of each batch in the sum, and the most examples
        self._examples = 0  # in the sum
        self._carried, self._carried_in = 0, -1  # those of them that count as applied, and in which epoch
        self._unpushed: _Unpushed | None = None

    @property
    def held(self) -> list[Range]:
        return self._unpushed.positions.ranges() if self._unpushed else []

    def iteration(self, of_job: int) -> int:
        """The iteration for the learner's next step. Each worker sums its own batches."""
        return of_job - of_job % self._accumulator.steps + self._gradients

    def accepts(self, batch: Batch) -> bool:
        """Whether a batch may join the sum, which weighs all batches alike."""
        return not self._gradients or batch.size == self._size or (batch.lone and self._is_alone)

    def add(self, batch: Batch, update: Update) -> Coroutine[None]:
        """Take a step's result, and push it if it completes the sum."""
        self._unpushed = self._unpushed or _Unpushed(batch)
        self._unpushed.add(batch, update)
        batch.epoch.unpushed = self._unpushed.counted
        if update.counts:  # a step that overflows under loss scaling adds nothing
            self._largest = max(self._largest if self._gradients else 0, update.examples)
            self._gradients, self._size, self._examples = (
                self._gradients + 1,
                batch.size,
                self._examples + update.examples,
            )
        if update.rate is not None:
            yield from self._push(update._replace(step_examples=self._largest), lone=batch.lone)

    def before(self, epoch: Epoch, lease: Lease, iteration: int) -> Coroutine[None]:
        """Push what cannot wait for the batches of this lease."""
        is_last = lease.range[0] == lease.range[1]
        if is_last and lease.lone and self._is_alone and self._unpushed:
            yield from self._unless_spoilt(epoch, self._carry(epoch))
        elif is_last or lease.uneven:
            yield from self.flush(epoch, iteration)

    def flush(self, epoch: Epoch, iteration: int) -> Coroutine[None]:
        """Push the sum as it is."""
        if self._gradients or self._unpushed:
            yield from self._unless_spoilt(epoch, self._flush(iteration))

    def forfeit(self, epoch: Epoch) -> None:
        """Forget the batches that may be leased again. A sum that has only those of earlier epochs is still good."""
        if self._unpushed or (self._carried and self._carried_in == epoch.number):
            self.discard()

    def end_epoch(self, epoch: Epoch) -> None:
        """What was carried into an epoch, and not pushed in it, has been reported as lost."""
        if self._unpushed or (self._carried and self._carried_in < epoch.number):
            self.discard()

    def discard(self) -> None:
        self._accumulator.discard()
        self._empty()

    @property
    def _is_alone(self) -> bool:
        return self._exchange.session.position.world_size == 1

    def _flush(self, iteration: int) -> Coroutine[None]:
        if not self._gradients:
            self._accumulator.stage_deltas()
            yield from self._push(Update(None, 0))
            return
        steps = self._accumulator.steps
        size = math.ceil(self._largest * self._gradients / steps)
        update = self._accumulator.flush(self._largest / size, iteration - iteration % steps + steps - 1)
        yield from self._push(update._replace(step_examples=size))

    def _carry(self, epoch: Epoch) -> Coroutine[None]:
        kept, incarnation = (self._gradients, self._examples), epoch.incarnation
        self._accumulator.stage_deltas()
        yield from self._push(Update(None, 0), carried=self._examples)
        if incarnation == self._exchange.session.client.incarnation:
            (self._gradients, self._examples), self._carried, self._carried_in = kept, kept[1], epoch.number
        else:  # the push may have been refused
            self._accumulator.discard()

    def _unless_spoilt(self, epoch: Epoch, pushing: Coroutine[None]) -> Coroutine[None]:
        """A sum that is not finite is no error if a callback has seen that, and has stopped the epoch."""
        try:
            yield from pushing
        except NotFinite:
            if not epoch.stop:
                raise
            self._accumulator.discard()
            yield from self._push(Update(None, 0, deltas=False))

    def _push(self, update: Update, *, lone: bool = False, carried: int = 0) -> Coroutine[None]:
        """A sum of carried batches alone has no positions, and is pushed with no lease."""
        unpushed, covered = self._unpushed, Covered(redeemed=self._carried, carried=carried)
        self._empty()
        if unpushed is None:
            return self._exchange.apply(update._replace(covered=covered))
        covered = covered._replace(ranges=unpushed.positions.ranges(), counted=unpushed.counted, steps=unpushed.batches)
        update = update._replace(examples=unpushed.examples, metrics=unpushed.metrics, covered=covered)
        return self._exchange.apply(update, unpushed.last._replace(lone=lone, inexact=unpushed.inexact))

    def _empty(self) -> None:
        if self._unpushed:
            self._unpushed.last.epoch.unpushed = 0
        self._gradients = self._examples = self._carried = 0
        self._unpushed = None
