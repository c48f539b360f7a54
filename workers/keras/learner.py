"""The learner of a Keras model in one `fit`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from heteps.errors import Unsupported
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.leases import Reach
from heteps.protocol.messages.training import EpochSignature, ModelSignature
from heteps.workers.connection import Connection
from heteps.workers.exchange import Update
from heteps.workers.keras import compatibility, logs, private, reader, variables
from heteps.workers.keras.accumulator import KerasAccumulator
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.callbacks import Callbacks
from heteps.workers.keras.input_pipeline import InputPipeline
from heteps.workers.keras.model_state import ModelState
from heteps.workers.keras.sources import GeneratorSource, SequentialSource
from heteps.workers.leases import Batch
from heteps.workers.trainer import Learner, Loaded, Trainer


class KerasLearner(Learner):
    """A compiled Keras model, its data and its batch callbacks. Making one compiles the step and declares the model."""

    accumulator: KerasAccumulator | None

    def __init__(
        self, backend: Backend, connection: Connection, model: Any, pipeline: InputPipeline, signature: ModelSignature
    ) -> None:
        self._connection, self._exchange, self._run = connection, connection.worker.exchange, connection.run
        self._model, self._pipeline, self._sync = model, pipeline, signature.mode.name == "sync"
        self._compiled_optimizer, self._optimizer = model.optimizer, variables.inner_optimizer(model.optimizer)
        self._step = step = backend.compile(model, pipeline.source)
        compatibility.check_built(model)
        if connection.session.position.world_size > 1:
            compatibility.check_metrics_add_up(model, pipeline.source)
        shared = variables.of_model(model, self._optimizer, set(step.trained), step.written)
        self.state = ModelState(backend, connection, shared, [self._optimizer], signature, pipeline.fingerprint(model))
        if variables.refresh_normalization(model) and self.state.differed:  # the step has captured the old copies
            self._step = backend.compile(model, pipeline.source)
        self._binding, self._buffers, self._tables = self.state.binding, self.state.buffers, self.state.tables
        self._tables.restart_norms()
        if variables.accumulation(self._optimizer) > 1:
            alone = connection.session.position.world_size == 1
            self.accumulator = KerasAccumulator(model, self._step, self.state, alone=alone)
        self._in_epoch, self._sample_bytes = False, reader.size(pipeline.source.sample)
        variables.vary_seeds(model.variables, connection.session.position.rank)

    def synchronize(self) -> None:
        """Spread what callbacks have done: the chief's weights and rate, and anyone's `stop_training`."""
        self._check_tables()
        self._model.stop_training = self.state.synchronize(stop=bool(self._model.stop_training))
        self.state.rate.synchronize(self._optimizer)

    def check_optimizer(self) -> None:
        if self._model.optimizer is not self._compiled_optimizer or self.state.slots_changed():
            raise Unsupported(
                "a callback that recompiles the model or changes the optimizer's state",
                "End this `fit`, make the change, and call `fit` again.",
            )

    def run_epoch(self, trainer: Trainer, signature: EpochSignature, callbacks: Callbacks) -> dict[str, Any]:
        """Train until the job has applied every example. Returns the job's logs, and leaves the true weights."""
        self._metrics = start = logs.metric_state(self._model)
        self._last: dict[str, Any] = {}  # the logs of the last step
        self._callbacks, self._group = callbacks, self._model.steps_per_execution  # hooks come once a group of steps
        self._steps = self._number = 0  # this worker's steps in the epoch, and the job's number of the last batch
        self._batch: Batch | None = None  # the last that it has loaded
        with self._pipeline.epoch(trainer, signature) as epoch, self._binding.attached(self._step.only_read):
            self._in_epoch = True
            try:
                result = self._run(trainer.run(epoch))
                if rest := self._steps % self._group:
                    self._hooks("on_train_batch_end", self._number - rest + self._group, self._last)
            finally:
                self._in_epoch = False
            self._run(trainer.pull_true_weights())
        if result.examples:
            self._binding.constrain()
        self.state.set_iterations([trainer.iterations])
        return logs.merged(self._model, start, result.metrics, self._last)

    def finalize(self, iterations: int) -> None:
        """With `use_ema`, the averages become the weights, as at the end of Keras's `fit`."""
        if self._optimizer.use_ema and iterations:
            weights, slot = self._model.weights, private.slot_finder(self._optimizer)
            for index in self._step.trained:
                weights[index].assign(slot(weights[index], "average"))

    @contextmanager
    def whole_state(self) -> Iterator[None]:
        """Show the true weights and the optimizer's state, for a checkpoint that may come in mid-epoch."""
        if not self._in_epoch:
            yield
            return
        with self._true_weights("a checkpoint"):
            self.state.fetch_slots()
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
        if self._steps % self._group == 0:
            self._connection.unlocked(self._hooks, "on_train_batch_begin", self._number, {})
        self._steps += 1

    def load_weights(self) -> None:
        self._binding.refresh()

    def step(self, batch: Batch, iteration: int) -> Coroutine[Update]:
        yield from ()
        return self._connection.unlocked(self._compute, batch, iteration)

    def undo_step(self) -> bool:
        logs.set_metric_state(self._model, self._metrics)
        return True

    def end_step(self, batch: Batch, *, failed: bool) -> bool:
        if failed or self._steps % self._group == 0:
            self._connection.unlocked(self._hooks, "on_train_batch_end", self._number, self._last)
        if self._callbacks.due():
            self._connection.session.statistics.logs = shown = logs.plain(self._last)
            self._callbacks.show(self._number, logs.for_callbacks(shown))
        return bool(self._model.stop_training)

    def _compute(self, batch: Batch, iteration: int) -> Update:
        adjustments = self._binding.constrain() if batch.progress else []  # Keras leaves the initial weights alone
        result = self._step(iteration, self._arrays, usual=batch.full)
        self._last, examples = result.logs, len(self._arrays[0])
        if self.accumulator:
            self.accumulator.note_step()
            staged = [] if result.rate is None else self.accumulator.take_deltas()
        else:
            staged = self._binding.deltas()
        if result.rate is not None:
            staged += zip(self._step.trained, result.gradients, strict=True)
        else:
            adjustments = []
            if not result.counts:  # an overflow
                self._tables.restart_norms()
        rows, metrics = self.state.stage(staged), (result.metrics - self._metrics).tobytes()
        self._metrics = result.metrics
        return Update(result.rate, examples, counts=result.counts, metrics=metrics, adjustments=adjustments, rows=rows)

    def _check_tables(self) -> None:
        if name := self._tables.replaced():
            raise Unsupported(f"a callback that sets the weights of the table '{name}'", "Set them between two fits.")

    def _hooks(self, hook: str, number: int, values: dict[str, Any]) -> None:
        callbacks = self._callbacks
        if listening := callbacks.listening[hook]:
            with self._true_weights(hook):
                shown = logs.for_callbacks(logs.plain(values))
                for callback in listening:
                    getattr(callback, hook)(number, shown)
        if callbacks.checkpoints and hook == "on_train_batch_end":
            callbacks.checkpoint(number, logs.for_callbacks(logs.plain(values)))

    @contextmanager
    def _true_weights(self, where: str) -> Iterator[None]:
        """Show the true weights for a while, and then go back to those that the next gradient is computed on."""
        pushed = self._buffers.weight_bytes[: self._buffers.layout.pushed_size]
        ahead = pushed.copy() if self._sync or not self._exchange.exact else None
        if ahead is not None:
            self._run(self._exchange.peek(0))
        self._binding.refresh()
        self._binding.constrain()
        yield
        self._check_tables()
        if path := self._binding.first_changed():
            raise Unsupported(f"a callback that changes {path} in {where}", "Change weights between epochs.")
        if ahead is not None:
            pushed[:] = ahead
