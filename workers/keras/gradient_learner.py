"""The learner of a Keras model whose optimizer runs on the servers: in async, bounded and sync mode."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from heteps.errors import Unsupported
from heteps.protocol.messages.training import ModelSignature
from heteps.workers.connection import Connection
from heteps.workers.exchange import Update
from heteps.workers.keras import logs, private, variables
from heteps.workers.keras.accumulator import KerasAccumulator
from heteps.workers.keras.backend import Backend, TrainStep
from heteps.workers.keras.input_pipeline import InputPipeline
from heteps.workers.keras.learner import KerasLearner
from heteps.workers.leases import Batch
from heteps.workers.trainer import Trainer


class GradientLearner(KerasLearner):
    """A learner that stages each step's gradient, and whose variables follow the replies."""

    accumulator: KerasAccumulator | None

    def __init__(
        self,
        backend: Backend,
        connection: Connection,
        model: Any,
        pipeline: InputPipeline,
        signature: ModelSignature,
        step: TrainStep,
        shared: Sequence[variables.SharedVariable],
    ) -> None:
        self._optimizer, self._sync = variables.inner_optimizer(model.optimizer), signature.mode.name == "sync"
        super().__init__(backend, connection, model, pipeline, signature, shared, [self._optimizer])
        self._step = backend.compile(model, pipeline.source) if self._is_outdated else step
        self.state.tables.restart_norms()
        if variables.accumulation(self._optimizer) > 1:
            alone = connection.session.position.world_size == 1
            self.accumulator = KerasAccumulator(model, self._step, self.state, alone=alone)
        self.trainer = Trainer(connection.worker, self, *self.state.iterations)

    def finalize(self) -> None:
        if self._optimizer.use_ema and self.trainer.iterations:
            weights, slot = self._model.weights, private.slot_finder(self._optimizer)
            for index in self._step.trained:
                weights[index].assign(slot(weights[index], "average"))

    def load_weights(self) -> None:
        self._binding.refresh()

    def undo_step(self) -> bool:
        logs.set_metric_state(self._model, self._metrics)
        return True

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
                self.state.tables.restart_norms()
        rows, metrics = self.state.stage(staged), (result.metrics - self._metrics).tobytes()
        self._metrics = result.metrics
        return Update(
            result.rate,
            examples,
            counts=result.counts,
            metrics=metrics,
            adjustments=adjustments,
            rows=rows,
            scanned=True,
        )

    def _training(self) -> AbstractContextManager[None]:
        return self._binding.attached(self._step.only_read)

    def _after_epoch(self) -> None:
        self.state.set_iterations([self.trainer.iterations])

    @contextmanager
    def _for_saving(self) -> Iterator[None]:
        with self._for_hook("a checkpoint"):
            self.state.fetch_slots()
            yield

    @contextmanager
    def _for_hook(self, hook: str) -> Iterator[None]:
        """Show the true weights for a while, and then go back to those that the next gradient is computed on."""
        buffers = self.state.buffers
        pushed = buffers.weight_bytes[: buffers.layout.pushed_size]
        ahead = pushed.copy() if self._sync or not self._exchange.exact else None
        if ahead is not None:
            self._run(self._exchange.peek(0))
        self._binding.refresh()
        self._binding.constrain()
        yield
        self.agreement.check_tables()
        if path := self._binding.first_changed():
            raise Unsupported(f"a callback that changes {path} in {hook}", "Change weights between epochs.")
        if ahead is not None:
            pushed[:] = ahead
