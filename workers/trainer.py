"""The training loop. Keras's `fit`, the NumPy client and the simulator all run it, each with a `Learner` of its own."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from msgspec import structs

from heteps.errors import Fenced, NotFinite
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.leases import EpochResult, Reach, Superseded
from heteps.protocol.messages.training import EpochSignature, Payload
from heteps.workers.accumulation import Accumulator, PartialSum
from heteps.workers.exchange import Update
from heteps.workers.leases import Batch, Epoch
from heteps.workers.worker import Worker


class Loaded(NamedTuple):
    """What the data has of a batch."""

    positions: int  # fewer than the batch has, if the data ends inside it
    examples: int  # which those positions hold. It may be 0
    inexact: int = 0  # examples that stand in for others, or are missing, since the data cannot go back to them


class Learner(ABC):
    """A model and its data in some framework, as the `Trainer` drives them. Only `step` is required.

    The learner owns the model's weights. The trainer exchanges only the worker's flat buffers, and calls the learner
    only while no reply can arrive in those.
    """

    accumulator: Accumulator | None = None  # if it sums the gradients of several steps for each update

    def load_batch(self, batch: Batch) -> Loaded | None:
        """Get a batch's examples ready. None means that the data, or the leased file, has ended before the batch."""
        return Loaded(batch.size, batch.size)

    def reach(self) -> Reach:
        """How far the data can go back from the last batch. By default every position is at hand."""
        return Reach()

    def begin_step(self, batch: Batch) -> None:  # noqa: B027 (optional)
        """Called once for each batch that has examples, before `step`."""

    def load_weights(self) -> None:  # noqa: B027 (optional)
        """Bring the model up to date with the weights buffer. Called before each `step`."""

    @abstractmethod
    def step(self, batch: Batch, iteration: int) -> Coroutine[Update]:
        """Compute the batch's gradient at that iteration of the job, and stage it with `Exchange.stage`.

        In local mode the learner applies it to its replica instead.
        """

    def undo_step(self) -> bool:
        """Forget a step whose gradient was not finite. Returns whether it can be computed again."""
        return True

    def end_step(self, batch: Batch, *, failed: bool) -> bool:
        """Called once the batch is pushed, or has `failed` to be finite. Returns whether the epoch is to stop."""
        return False


class ScriptLearner(Learner):
    """The learner of a script that makes its own steps. Each one's `update` is set before the trainer asks for it."""

    update: Update

    def step(self, batch: Batch, iteration: int) -> Coroutine[Update]:
        yield from ()
        return self.update

    def undo_step(self) -> bool:
        return False


class Trainer:
    """One worker's loop over the epochs of one declared model: lease examples, compute a step, and push it.

    `run` is a whole epoch. Where the user's script has the loop, its iterator calls `next_batch` and its step `train`.
    """

    def __init__(self, worker: Worker, learner: Learner, iterations: int = 0) -> None:
        self._worker, self._session, self._exchange, self._learner = worker, worker.session, worker.exchange, learner
        self.iterations = iterations  # of the job, in reference batches, before the open epoch
        self._step_seconds: float | None = None
        self._fill = 1.0  # the examples for each position of the last batch
        self._sum = PartialSum(self._exchange, learner.accumulator) if learner.accumulator else None
        self._outdated = False  # whether the worker's weights must be pulled before its next step

    def open_epoch(self, signature: EpochSignature, seed: int, payload: Payload | None = None) -> Coroutine[Epoch]:
        """Wait for every worker. The chief's `seed` counts, and `payload` is what else this worker brings.

        If that is tentative, the epoch's `opened` may say that it is called off. It has no batches then.
        """
        broadcast = yield from self._worker.barrier(structs.replace(payload or Payload(), seed=seed), signature)
        self._exchange.superseded &= broadcast.called_off
        return Epoch(signature, broadcast, self._step_seconds, self._session.client.incarnation)

    def run(self, epoch: Epoch) -> Coroutine[EpochResult]:
        """Train on this worker's batches until the job has applied every example."""
        while batch := (yield from self.next_batch(epoch)):
            yield from self.train(batch)
        assert epoch.result
        return epoch.result

    def next_batch(self, epoch: Epoch) -> Coroutine[Batch | None]:
        """The next batch of this worker's lease, or of a new one. None once the epoch is over."""
        client = self._session.client
        epoch.time_step(started := client.now())
        while True:
            if epoch.incarnation != client.incarnation:
                epoch.forfeit(client.incarnation)
                self._outdated = True
                if self._sum:
                    self._sum.forfeit(epoch)
            if not (request := epoch.request()):
                return epoch.batch(started)
            request.reach = self._learner.reach()
            if self._sum:
                if epoch.uneven:
                    yield from self._sum.flush(epoch, self._iteration(epoch.counted))
                request.held = self._sum.held
            try:
                lease = yield from self._worker.lease(request)
            except Fenced:
                epoch.retract(request)
                yield from self._exchange.rejoin()
                continue
            self._step_seconds = epoch.step_seconds
            if isinstance(lease, EpochResult):
                self._finish(epoch, lease)
                return None
            epoch.accept(lease)
            started = client.now()  # a pull is a part of the step, and over a slow link a large one
            if self._sum:
                yield from self._sum.before(epoch, lease, self._iteration(epoch.counted))
            if lease.pull or self._outdated:
                yield from self._pull()

    def pull_true_weights(self) -> Coroutine[None]:
        """Bring the worker's buffer up to date after an epoch.

        A worker that is an epoch behind skips this: over a slow link it would otherwise never catch up.
        """
        if self._exchange.superseded:
            self._outdated = True
        else:
            yield from self._pull()

    def train(self, batch: Batch) -> Coroutine[None]:
        """Compute and push one batch. Positions with no example are pushed too, so that the epoch can end."""
        epoch, learner, of_file = batch.epoch, self._learner, bool(batch.epoch.signature.unit)
        loaded = learner.load_batch(batch)
        if loaded is None and not of_file:
            epoch.end_at(batch.round[0] if batch.round else batch.start)
            return
        batch = epoch.shortened(batch, loaded.positions) if loaded else epoch.with_rest(batch)
        if loaded and batch.full:
            self._note_fill(epoch, loaded.examples / batch.size)
        if loaded and loaded.inexact:
            batch = batch._replace(inexact=loaded.inexact)
        if not (loaded and loaded.examples):
            yield from self._push(Update(None, 0, deltas=False, counts=not of_file), batch)
            return
        if self._sum and not self._sum.accepts(batch):
            yield from self._sum.flush(epoch, self._iteration(batch.progress))
        learner.begin_step(batch)
        try:
            yield from self._step(batch)
        except NotFinite:
            if not learner.end_step(batch, failed=True):  # as Keras's TerminateOnNaN stops it without an error
                raise
            if self._sum:
                self._sum.discard()
            yield from self._push(Update(None, 0, deltas=False, counts=False), batch)
            epoch.stop = True
        else:
            epoch.stop |= learner.end_step(batch, failed=False)

    def _note_fill(self, epoch: Epoch, fill: float) -> None:
        """Leave a step untimed if its batch holds fewer examples than the one before, as a dataset's last may.

        This worker would seem faster than it is, and so the others slow.
        """
        if fill < self._fill:
            epoch.skip_timing()
        self._fill = fill

    def _step(self, batch: Batch) -> Coroutine[None]:
        """A gradient that is not finite is computed again on the true weights, a few times at most."""
        exchange, learner = self._exchange, self._learner
        while True:
            learner.load_weights()
            try:
                iteration = self._iteration(batch.progress)
                if self._sum:
                    update = yield from learner.step(batch, self._sum.iteration(iteration))
                    return (yield from self._sum.add(batch, update))
                return (yield from self._push((yield from learner.step(batch, iteration)), batch))
            except NotFinite as error:
                if self._sum or not learner.undo_step():  # the batches before this one in a sum are spoilt too
                    raise
                exchange.skip_non_finite(error)
                yield from self._pull()

    def _push(self, update: Update, batch: Batch) -> Coroutine[None]:
        return self._exchange.apply(update, batch)

    def _finish(self, epoch: Epoch, result: EpochResult) -> None:
        epoch.result = EpochResult(*structs.astuple(result))
        self._exchange.superseded = isinstance(result, Superseded)
        self.iterations += math.ceil(result.counted / self._exchange.reference)
        if self._sum:
            self._sum.end_epoch(epoch)

    def _iteration(self, progress: int) -> int:
        return self.iterations + progress // self._exchange.reference

    def _pull(self) -> Coroutine[None]:
        self._outdated = False
        return self._exchange.pull(frozen=False)
