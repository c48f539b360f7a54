"""The learner of a Keras model in one `fit`: what all modes have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from heteps.errors import Unsupported
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.leases import Reach
from heteps.protocol.messages.training import EpochSignature, ModelSignature
from heteps.workers.connection import Connection
from heteps.workers.exchange import Update
from heteps.workers.keras import logs, reader, variables
from heteps.workers.keras.agreement import Agreement, Waits
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.callbacks import Callbacks
from heteps.workers.keras.input_pipeline import InputPipeline
from heteps.workers.keras.model_state import ModelState
from heteps.workers.keras.sources import GeneratorSource, SequentialSource
from heteps.workers.leases import Batch
from heteps.workers.trainer import Learner, Loaded, Trainer


class KerasLearner(Learner):
    """A compiled Keras model, its data and its batch callbacks. Making one declares the model."""

    trainer: Trainer
    _step_has_hooks = False  # whether `on_train_batch_end` comes before the push, which then has what it changes

    def __init__(
        self,
        backend: Backend,
        connection: Connection,
        model: Any,
        pipeline: InputPipeline,
        signature: ModelSignature,
        shared: Sequence[variables.SharedVariable],
        optimizers: Sequence[Any],
    ) -> None:
        self._connection, self._exchange, self._run = connection, connection.worker.exchange, connection.run
        self._model, self._pipeline = model, pipeline
        self._compiled_optimizer, self._optimizers = model.optimizer, optimizers
        self.state = ModelState(backend, connection, shared, optimizers, signature, pipeline.fingerprint(model))
        # Whether the step has captured old copies of Normalization layers' weights, and must be compiled again.
        self._is_outdated = variables.refresh_normalization(model) and self.state.differed
        self._binding, self._in_epoch = self.state.binding, False
        self.agreement = Agreement(connection, model, self.state, optimizers)
        self._sample_bytes = reader.size(pipeline.source.sample)
        variables.vary_seeds(model.variables, connection.session.position.rank)

    @abstractmethod
    def finalize(self) -> None:
        """With `use_ema`, the averages become the weights, as at the end of Keras's `fit`."""

    @abstractmethod
    def _compute(self, batch: Batch, iteration: int) -> Update:
        """Run the step on the batch that was loaded last."""

    @abstractmethod
    def _training(self) -> AbstractContextManager[None]:
        """The context of an epoch's steps. On leaving it the variables get what the weights buffer holds."""

    @abstractmethod
    def _after_epoch(self) -> None:
        """Give the optimizers the job's `iterations`."""

    @abstractmethod
    def _for_hook(self, hook: str) -> AbstractContextManager[None]:
        """The context of the user's batch hooks."""

    @abstractmethod
    def _for_saving(self) -> AbstractContextManager[None]:
        """The context in which a checkpoint in mid-epoch finds the true weights and the optimizer's state."""

    def check_optimizer(self) -> None:
        if self._model.optimizer is not self._compiled_optimizer or self.state.slots_changed():
            raise Unsupported(
                "a callback that recompiles the model or changes the optimizer's state",
                "End this `fit`, make the change, and call `fit` again.",
            )

    def run_epoch(self, signature: EpochSignature, callbacks: Callbacks, waits: Waits) -> tuple[dict[str, Any], Waits]:
        """Train until the job has applied every example, and leave the true weights.

        Returns the job's logs, and the collectives that are to follow: the `waits` that any worker has asked for.
        """
        self._metrics = start = logs.metric_state(self._model)
        self._last: dict[str, Any] = {}  # the logs of the last step
        self._callbacks, self._group = callbacks, self._model.steps_per_execution  # hooks come once a group of steps
        self._steps = self._number = 0  # this worker's steps in the epoch, and the job's number of the last batch
        self._batch: Batch | None = None  # the last that it has loaded
        epoch = self.agreement.open_epoch(self.trainer, signature, *self._pipeline.propose(signature), waits)
        with self._pipeline.reading(epoch), self._training():
            self._in_epoch = True
            try:
                result = self._run(self.trainer.run(epoch))
                if rest := self._steps % self._group:
                    self._end_group(self._number - rest + self._group, hooks=True)
            finally:
                self._in_epoch = False
            self._run(self.trainer.pull_true_weights())
        if result.examples:
            self._binding.constrain()
        self._after_epoch()
        agreed = (
            Waits(True, True) if self.state.separate or result.stopped or epoch.opened.stop else Waits.of(epoch.opened)
        )
        return logs.merged(self._model, start, result.metrics, self._last), agreed

    @contextmanager
    def whole_state(self) -> Iterator[None]:
        """Show the true weights and the optimizer's state, for a checkpoint that may come in mid-epoch."""
        if not self._in_epoch:
            yield
            return
        with self._for_saving():
            yield

    def load_batch(self, batch: Batch) -> Loaded | None:
        if (arrays := self._connection.unlocked(self._pipeline.take, batch)) is None:
            return None
        self._arrays, self._batch = arrays, batch
        return Loaded(self._pipeline.source.taken, len(arrays[0]), self._pipeline.source.inexact)

    def reach(self) -> Reach:
        """Batches may be larger than the sample, so only half of what a sequential source keeps is relied on."""
        source, batch = self._pipeline.source, self._batch
        if batch is None or source.unit or not isinstance(source, SequentialSource):
            return Reach()
        kept = source.kept_bytes // 2 // self._sample_bytes * source.reference
        whole_pass = batch.epoch.signature.examples in (None, source.length)
        return Reach(
            max(batch.start - kept, 0), whole_pass and not (isinstance(source, GeneratorSource) or source.draws_from)
        )

    def begin_step(self, batch: Batch) -> None:
        self._number = batch.progress // self._exchange.reference
        if self._callbacks.listening["on_train_batch_begin"] and self._steps % self._group == 0:
            self._connection.unlocked(self._hooks, "on_train_batch_begin", self._number, {})
        self._steps += 1

    def step(self, batch: Batch, iteration: int) -> Coroutine[Update]:
        yield from ()
        update = self._connection.unlocked(self._compute, batch, iteration)
        if self._step_has_hooks and self._steps % self._group == 0:
            self._connection.unlocked(self._hooks, "on_train_batch_end", self._number, self._last)
        return update

    def end_step(self, batch: Batch, *, failed: bool) -> bool:
        is_watched = self._callbacks.listening["on_train_batch_end"] or self._callbacks.checkpoints
        if is_watched and (failed or self._steps % self._group == 0):
            self._connection.unlocked(self._end_group, self._number, hooks=not self._step_has_hooks)
        if self._callbacks.due():
            self._connection.session.statistics.logs = shown = logs.plain(self._last)
            self._callbacks.show(self._number, logs.for_callbacks(shown))
        return bool(self._model.stop_training)

    def _end_group(self, number: int, *, hooks: bool) -> None:
        if hooks:
            self._hooks("on_train_batch_end", number, self._last)
        if self._callbacks.checkpoints:
            self._callbacks.checkpoint(number, logs.for_callbacks(logs.plain(self._last)))

    def _hooks(self, hook: str, number: int, values: dict[str, Any]) -> None:
        if listening := self._callbacks.listening[hook]:
            with self._for_hook(hook):
                shown = logs.for_callbacks(logs.plain(values))
                for callback in listening:
                    getattr(callback, hook)(number, shown)
