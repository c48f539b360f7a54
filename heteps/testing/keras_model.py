"""One Keras model that stands in for every worker's, with the step that `fit` uses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import keras
import tensorflow as tf

from heteps.errors import HetepsError, Unsupported
from heteps.optimizers.kernels import Floats
from heteps.protocol.messages.base import Logs
from heteps.protocol.messages.leases import EpochResult
from heteps.testing.models import Indices, SimulatedModel
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Exchange, Update
from heteps.workers.keras import compatibility, logs, private, variables
from heteps.workers.keras.sources import ArraySource
from heteps.workers.tensorflow import private as tf_private
from heteps.workers.tensorflow.backend import TensorFlowBackend
from heteps.workers.tensorflow.embedding.conversion import tables_in


class _Strategy(tf.distribute.Strategy):  # type: ignore[misc]
    """A strategy that only lets a step hand over its gradients: there is no job to join, and no custom loop."""

    def __init__(self) -> None:
        super().__init__(tf_private.Extended(self, self, lambda variable: None))

    def step(self, function: Any) -> Any:
        return function()

    def take(self, update: tf_private.OptimizerUpdate) -> None:
        raise Unsupported("a custom loop in the simulator", "Override `train_step`, or use `train`.")


class KerasModel(SimulatedModel):
    """A Keras model in the simulator, as a context. Afterwards it is an ordinary one again, with a fresh optimizer."""

    def __init__(self, model: Any, x: Any, y: Any, sample_weight: Any, reference: int, mode: str) -> None:
        _check(model, mode)
        if not private.are_arrays((x, y, sample_weight)):
            raise Unsupported("simulating on data other than arrays", "Give `fit` NumPy arrays.")
        self._model = model
        backend, arrays = TensorFlowBackend(_Strategy()), private.packed_arrays(x, y, sample_weight, None)
        self._source = ArraySource(backend.view, arrays, lambda _: reference, False)
        self.examples = self._source.length or 0
        self._attached = ExitStack()
        self._last: dict[str, Any] = {}
        self._own_strategy = tf_private.strategy_of_optimizer(model.optimizer)
        try:
            self._step = step = backend.compile(model, self._source)
            compatibility.check_built(model)
            shared = variables.of_model(model, step.optimizer, set(step.trained), step.written)
        except BaseException:
            tf_private.adopt(model.optimizer, self._own_strategy)
            raise
        super().__init__([each.described for each in shared])
        backend.bind(shared, self.initial).capture()
        self._current = self.buffers()
        self._binding = backend.bind(shared, self._current)
        self._metrics = logs.metric_state(model)

    def __enter__(self) -> Self:
        self._model.reset_metrics()
        self._attach()
        return self

    def __exit__(self, *exception: object) -> None:
        self._attached.close()
        self._binding.constrain()
        private.raw_iterations(self._model.optimizer).assign(0)
        tf_private.adopt(self._model.optimizer, self._own_strategy)

    def step(self, exchange: Exchange, indices: Indices, rows: list[Floats], iteration: int, *, first: bool) -> Update:
        pushed = slice(self.layout.pushed_size)
        self._current.weight_bytes[pushed] = exchange.buffers.weight_bytes[pushed]
        self._binding.refresh()
        adjustments = [] if first else self._binding.constrain()
        outcome = self._step(iteration, self._source.select(indices), usual=False)
        for index, values in (*self._binding.deltas(), *zip(self._step.trained, outcome.gradients, strict=True)):
            exchange.stage(index, values)
        metrics, self._metrics, self._last = outcome.metrics - self._metrics, outcome.metrics, outcome.logs
        return Update(outcome.rate, len(indices), metrics=metrics.tobytes(), adjustments=adjustments)

    def logs(self, result: EpochResult) -> Logs:
        self._model.reset_metrics()
        self._metrics = start = logs.metric_state(self._model)
        merged = logs.merged(self._model, start, result.metrics, {}) or logs.plain(self._last)
        self._model.reset_metrics()
        return merged

    @contextmanager
    def showing(self, buffers: Buffers) -> Iterator[Any]:
        """The model holds the weights too, and may be evaluated."""
        self._current.weight_bytes[:] = buffers.weight_bytes
        self._attached.close()
        self._binding.constrain()
        yield self._model.get_weights()
        self._attach()

    def _attach(self) -> None:
        self._attached.enter_context(self._binding.attached(self._step.only_read))
        self._metrics = logs.metric_state(self._model)


def _check(model: Any, mode: str) -> None:
    if not isinstance(model, keras.Model):
        raise HetepsError(
            f"Give `fit` a compiled Keras model, not {type(model).__name__}. For a function, use `train`."
        )
    compatibility.check_compiled(model, mode)
    if tables_in(model):
        raise Unsupported("heteps.Embedding in the simulator", "Use keras.layers.Embedding there.")
    optimizer = variables.inner_optimizer(model.optimizer)
    # Each worker would need a state of its own for these.
    for setting in ("gradient_accumulation_steps", "use_ema"):
        if getattr(optimizer, setting):
            raise Unsupported(f"{setting} in the simulator", "Leave it out.")
    if optimizer is not model.optimizer:
        raise Unsupported("loss scaling in the simulator", "Compile with auto_scale_loss=False.")
    if int(private.raw_iterations(optimizer)):
        raise Unsupported("simulating with an optimizer that has made steps", "Compile the model with a new one.")
