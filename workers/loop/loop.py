"""The epochs of a loop that the script steps through: it gets one batch at a time, and heteps works between them."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.leases import EpochResult
from heteps.protocol.messages.training import BarrierSignature, Batching, EpochSignature, Mode, Payload
from heteps.workers import randomness, streams
from heteps.workers.connection import Connection
from heteps.workers.exchange import Update
from heteps.workers.leases import Batch, Epoch
from heteps.workers.local.trainer import LocalTrainer
from heteps.workers.loop.data import Data, Order
from heteps.workers.loop.declaration import Declaration
from heteps.workers.loop.means import Means, as_float
from heteps.workers.loop.model import Model
from heteps.workers.loop.schedule import Schedule, Tally
from heteps.workers.meter import COMPUTE, INPUT
from heteps.workers.trainer import Loaded, ScriptLearner

Schedules = Mapping[Schedule, Callable[[int], None]]  # each with what makes so many of its steps

_WORKERS = "workers"  # their number, among a collective's sums
_STOP_ALIKE = "To stop after so many steps, compare `strategy.iterations`, and again after the inner loop."
_log = logging.getLogger("heteps")


class _FinishedStep(ScriptLearner):
    """A script's learner whose batches may have fewer examples than positions, or none."""

    def load_batch(self, batch: Batch) -> Loaded:
        return Loaded(batch.size, self.update.examples)


@dataclass
class OpenEpoch:
    """An epoch that has begun, and that the job has yet to hear the end of from this worker."""

    epoch: Epoch
    data: Data
    schedules: Schedules
    loads: int  # of the model, at its start
    contexts: ExitStack = field(default_factory=ExitStack)  # which last while the script is in the loop
    batch: Batch | None = None  # that the script has in hand
    size: int = 0  # its examples
    batches: int = 0  # that the script has been given
    examples: int = 0  # that it has trained
    trains: bool = False  # whether the script has computed a gradient. Until then it is taken to be evaluating
    stepped: bool = False  # whether it has updated the weights with the batch in hand
    left: bool = False  # whether it has broken out of the loop
    left_with: list[int] | None = None  # the checksums of the weights then

    @property
    def has_trained(self) -> bool:
        return self.stepped or self.examples > 0


class Loop:
    """One worker's side of the epochs of one model in local mode.

    Python closes an iterator alike for `break` and for an exception, and after the latter nothing may wait or be
    recorded. So an epoch that the script has left is stopped only at the script's next call, by `end_epoch`.
    """

    def __init__(self, connection: Connection, model: Model, mode: Mode, why_local: str) -> None:
        self._connection, self._worker, self._run = connection, connection.worker, connection.run
        self._session, self._model, self._learner = connection.session, model, _FinishedStep()
        self._declaration = Declaration(connection, model, mode, why_local)
        self._trainer: LocalTrainer
        self.open: OpenEpoch | None = None
        self.means = Means(self._session)
        self.last_means: dict[str, float] = {}  # the job's, since the last epoch began
        self._iterations = 0.0  # the job's reference batches before the open epoch
        self._alone = self._session.position.world_size == 1  # and so far nobody else has trained
        self._outdated = False  # whether it has left out a pull, since it was catching up
        self._stopped_with = 0.0  # the workers at the end of the last epoch, if a script broke out of it

    @property
    def in_epoch(self) -> bool:
        return self.open is not None and not self.open.left

    @property
    def iterations(self) -> int:
        """The job's reference batches before the one in hand, as far as this worker knows."""
        batch = self.open.batch if self.open else None
        return int(self._iterations + (batch.progress / self._worker.exchange.reference if batch else 0))

    @property
    def relative_batch(self) -> float:
        """This worker's batch size over the reference batch. Only its group's settings make it other than 1."""
        batch = self.open.batch if self.open else None
        return batch.epoch.batch_size / self._worker.exchange.reference if batch else 1.0

    def average(self, value: Any) -> float:
        """Between epochs: the mean of a number over all workers."""
        self.end_epoch()
        payload = Payload(sums={"average": [as_float("of the metric", value), 1.0]})
        total, count = self._run(self._worker.barrier(payload, BarrierSignature("a scheduler's step"))).sums["average"]
        return total / count

    def note_replaced(self) -> None:
        """Turn to another model, and warn if this worker could not get the weights of the last."""
        self._declaration.forget_roles()
        exchange = self._worker.exchange
        exchange.warns = True
        exchange.note_training()

    def schedule_steps(self, schedule: Schedule) -> int:
        """The steps that a schedule is to make, now that the script has stepped it within an epoch."""
        if not (self.open and (batch := self.open.batch)):
            return 1
        return schedule.call(self.open.batches, (batch.progress + batch.size) / self._worker.exchange.reference)

    def epoch(self, data: Data, reference: int, batches: Batching, schedules: Schedules) -> Generator[Any, None, None]:
        """The batches that fall to this worker. After the last, the model has the true weights."""
        self.end_epoch()
        order, epoch = self._open_epoch(data, reference, batches)
        self.open = current = OpenEpoch(epoch, data, schedules, self._model.loads)
        self._trainer.lookahead, self.last_means = data.lookahead, {}
        for schedule in schedules:
            schedule.begin_epoch()
        try:
            current.contexts.callback(data.end)
            if stream := self._stream():
                current.contexts.enter_context(randomness.branched(stream))
            while batch := self._run(self._next_batch(current)):
                current.batch, current.stepped = batch, False
                yield from self._give(current, order, batch.start, batch.stop)
            if not current.batches and order.size and _only_looked(epoch.result):  # `next(iter(data))` needs one
                yield from self._give(current, order, 0, reference)
        except GeneratorExit:
            if self.open is current and current.has_trained and self._session.position.world_size > 1:
                with suppress(RuntimeError):  # a step that has failed may have left no weights to read
                    current.left_with = self._declaration.trained_checksums()
            raise
        finally:
            current.left = True
            current.contexts.close()
        self.end_epoch()

    def end_epoch(self) -> None:
        """Wait for the end of the open epoch, if there is one. If the script has left it, it stops for every worker."""
        if not (current := self.open):
            return
        current.left = True
        current.contexts.close()
        if current.left_with and current.left_with != self._declaration.trained_checksums():
            raise HetepsError(
                "The script has set weights after a `break`, where they would count as this worker's steps. "
                "Call `strategy.barrier()` first."
            )
        self._run(self._count_stepped())
        self.open, epoch = None, current.epoch
        epoch.stop = True
        if not epoch.result:
            self._run(self._trainer.run(epoch))
        result = epoch.result
        assert result
        pulls = bool(result.examples) or self._outdated
        sums = self._declaration.changed_by_steps(pulls=pulls or self._model.loads > current.loads) | {_WORKERS: [1.0]}
        agreed = self._run(self._worker.barrier(Payload(sums=sums, means=self.means.take())))
        self._stopped_with = agreed.sums[_WORKERS][0] if result.stopped and result.examples else 0.0
        self.last_means, self._alone = agreed.means, self._alone and current.examples == result.examples
        # A lone worker's weights are the true ones, but for the last bit. Left alone, they equal plain training's.
        if pulls and not self._alone:
            self._run(self._trainer.pull_true_weights())
            self._outdated = self._worker.exchange.superseded
        if self._declaration.after_epoch(agreed.sums, stopped=result.stopped):
            self._take_declaration()
        self._follow(current, result)

    def flush(self) -> Coroutine[None]:
        """Every call of the script's ends the open epoch first, so with one open this worker is leaving the job."""
        if self.open and self.open.has_trained and self._session.position.world_size > 1:
            _log.warning(
                "heteps: %s has ended its script within an epoch, so its weights were not the job's. After a `break`, "
                "call `strategy.barrier()` before you use them. %s",
                *(self._session.client.who, _STOP_ALIKE),
            )
        yield from self._count_stepped()
        yield from self._declaration.local.flush()

    def close(self) -> None:
        self._declaration.local.close()

    def _open_epoch(self, data: Data, reference: int, batches: Batching) -> tuple[Order, Epoch]:
        """Agree with the other workers on the model and on the order, and open the epoch.

        One collective does both, unless the model has changed, or the epoch's size may depend on the chief's order.
        """
        self._worker.exchange.warns = False  # a model that is declared anew has all that the last one has trained
        data.begin(self._stream())
        order, declaration, epoch = Order(data, reference), self._declaration, None
        changes, payload = declaration.changed_by_script(), order.offer()
        payload.sums, is_current = changes | {_WORKERS: [1.0]}, declaration.is_current(reference, batches)

        def opening(brought: Payload | None = None) -> Epoch:
            signature = EpochSignature(order.size, data.epochs, nominal=True)
            return self._run(self._trainer.open_epoch(signature, 0, brought))

        if declaration.separate or not data.has_fixed_size:
            agreed = self._run(self._worker.barrier(payload))
        else:
            payload.tentative, payload.changed = True, bool(changes) or not is_current
            epoch = opening(payload)
            agreed = epoch.opened
        if agreed.sums[_WORKERS][0] < self._stopped_with and self._session.is_chief:
            _log.warning("heteps: a worker has left after a `break`, and the others train on. %s", _STOP_ALIKE)
        order.agree(agreed.chief, self._session.client.who)
        if epoch is None or agreed.called_off:
            if declaration.before_epoch(agreed.sums, reference, batches):
                self._take_declaration()
            return order, opening()
        self._worker.fused += 1
        if not is_current:  # it has come after the epoch's start
            raise HetepsError(
                f"{self._session.client.who} has another model or batch size than the job has trained this epoch with. "
                "Give every worker the same script. To start afresh, give --checkpoint-dir another folder."
            )
        return order, epoch

    def _take_declaration(self) -> None:
        self._trainer, self._worker.local = LocalTrainer(self._worker, self._learner, self._declaration.local), self

    def _stream(self) -> object | None:
        """The key of this worker's own random streams. A lone worker draws as the script would without heteps."""
        position = self._session.position
        late = streams.late_start(self._worker)
        return None if position.world_size == 1 else (position.rank, late, self._worker.place)

    def _give(self, current: OpenEpoch, order: Order, start: int, stop: int) -> Iterator[Any]:
        wanted, epoch = order.at(start, stop), current.epoch
        current.size = len(wanted.keys)
        if not current.size:
            return
        ahead = [(stop, order.size)] if self._session.fleet.workers == 1 else self._trainer.upcoming(epoch)
        self._session.meter.enter(INPUT)
        loaded = current.data.load(wanted, order.within(ahead if current.batch else (), epoch.batch_size or 1))
        self._session.meter.enter(COMPUTE)
        current.batches += 1
        yield loaded
        if self.open is not current:
            raise HetepsError(
                "This epoch was ended from within, by a loop over another prepared loader or by a call of barrier, "
                "broadcast, gather or prepare. Make those between epochs. A loader that is not prepared works anywhere."
            )

    def _next_batch(self, current: OpenEpoch) -> Coroutine[Batch | None]:
        yield from self._count(current)
        return (yield from self._trainer.next_batch(current.epoch))

    def _count(self, current: OpenEpoch) -> Coroutine[None]:
        """Tell the trainer of the batch in hand, which merges replies and reads the fragments that are due."""
        batch, current.batch = current.batch, None
        if batch:
            examples = current.size * current.trains
            tallies = [each.take(first=not current.examples) for each in current.schedules if examples]
            metrics = np.array(tallies, "<f8").tobytes() if tallies else b""
            self._learner.update = Update(0.0, examples, batch.size, metrics=metrics)
            current.examples += examples
            yield from self._trainer.train(batch)

    def _count_stepped(self) -> Coroutine[None]:
        if self.open and self.open.left and self.open.stepped:
            yield from self._count(self.open)

    def _follow(self, current: OpenEpoch, result: EpochResult) -> None:
        """Bring the counts of epochs, batches and schedules to the job's."""
        batches = result.counted / self._worker.exchange.reference if result.examples else 0.0
        self._iterations += batches
        current.data.epochs += not _only_looked(result)
        tallies = np.frombuffer(result.metrics or b"", "<f8").reshape(-1, len(Tally._fields))
        for (schedule, advance), tally in zip(current.schedules.items(), tallies.tolist(), strict=False):
            advance(schedule.end_epoch(Tally(*tally), batches))


def _only_looked(result: EpochResult | None) -> bool:
    """Whether a script has left an epoch with nothing trained."""
    return bool(result and result.stopped and not result.examples)
