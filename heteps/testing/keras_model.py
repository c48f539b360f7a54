"""One Keras model that stands in for every worker's, with the step that `fit` uses."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import keras
import tensorflow as tf

from heteps.errors import HetepsError, Unsupported
from heteps.optimizers.kernels import Floats
from heteps.protocol.messages.base import Logs
from heteps.protocol.messages.leases import EpochResult
from heteps.protocol.messages.training import Mode
from heteps.testing.local_keras_model import LocalKerasModel
from heteps.testing.models import Indices, SimulatedModel
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Stager, Update
from heteps.workers.keras import compatibility, logs, private, variables
from heteps.workers.keras.mode import ForServers, compile_for, for_local, relied_on
from heteps.workers.keras.sources import ArraySource
from heteps.workers.local.choice import Requirement
from heteps.workers.tensorflow import private as tf_private
from heteps.workers.tensorflow.backend import TensorFlowBackend, TensorFlowBinding
from heteps.workers.tensorflow.embedding.conversion import tables_in


class _Strategy(tf.distribute.Strategy):  # type: ignore[misc]
    """A strategy that only lets a step hand over its gradients: there is no job to join, and no custom loop."""

    def __init__(self) -> None:
        super().__init__(tf_private.Extended(self, self, lambda variable: None))

    def step(self, function: Any) -> Any:
        return function()

    def take(self, update: tf_private.OptimizerUpdate) -> None:
        raise Unsupported("a custom loop in the simulator", "Override `train_step`, or use `train`.")

    def update(self, optimizer: Any, weights: Any, apply: Callable[[], None], *, in_run: bool) -> None:
        apply()


class KerasModel(SimulatedModel):
    """A Keras model whose optimizer the simulated servers run. After `close` it is an ordinary one again."""

    def __init__(self, model: Any, source: ArraySource, compiled: ForServers) -> None:
        self._model, self._source, (self._step, shared) = model, source, compiled
        super().__init__([each.described for each in shared])
        TensorFlowBinding(shared, self.initial).capture()
        self._current = self.buffers()
        self._binding, self._attached = TensorFlowBinding(shared, self._current), ExitStack()
        self._last: dict[str, Any] = {}
        self._is_trained, self._metrics = False, logs.metric_state(model)
        model.reset_metrics()
        self._attach()

    def close(self) -> None:
        self._attached.close()
        if self._is_trained:
            self._binding.constrain()
        private.raw_iterations(self._model.optimizer).assign(0)

    def step(self, exchange: Stager, indices: Indices, rows: list[Floats], iteration: int, *, first: bool) -> Update:
        pushed, self._is_trained = slice(self.layout.pushed_size), True
        self._current.weight_bytes[pushed] = exchange.buffers.weight_bytes[pushed]
        self._binding.refresh()
        adjustments = [] if first else self._binding.constrain()
        outcome = self._step(iteration, self._source.select(indices), usual=False)
        staged = *self._binding.deltas(), *zip(self._step.trained, outcome.gradients, strict=True)
        exchange.stage(tuple(position for position, _ in staged), [values for _, values in staged])
        metrics, self._metrics, self._last = outcome.metrics - self._metrics, outcome.metrics, outcome.logs
        return Update(outcome.rate, len(indices), metrics=metrics.tobytes(), adjustments=adjustments)

    def logs(self, result: EpochResult) -> Logs:
        merged, self._metrics = logs.of_job(self._model, result.metrics, self._last)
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


class KerasModels:
    """A Keras model in the simulator, as a context: its form for the given `mode`, and that for local mode."""

    def __init__(self, model: Any, x: Any, y: Any, sample_weight: Any, reference: int, mode: Mode) -> None:
        _check(model)
        if not private.are_arrays((x, y, sample_weight)):
            raise Unsupported("simulating on data other than arrays", "Give `fit` NumPy arrays.")
        tf_private.route_keras()
        self._model, self._backend = model, TensorFlowBackend(_Strategy())
        arrays = private.packed_arrays(x, y, sample_weight, None)
        self._source = ArraySource(self._backend.view, arrays, lambda _: reference, False)
        self.examples = self._source.length or 0
        self.required: Requirement | None = None
        self.current: KerasModel | LocalKerasModel
        own_strategy = tf_private.strategy_of_optimizer(model.optimizer)
        self._closing = ExitStack()
        if model.optimizer:
            self._closing.callback(tf_private.adopt, model.optimizer, own_strategy)
        with self._closing:
            compiled, self.required = compile_for(self._backend, model, self._source, mode, has_tables=lambda: False)
            if isinstance(compiled, ForServers):
                _check_for_servers(model)
                self.required = relied_on(model, compiled, [])
                self.current = KerasModel(model, self._source, compiled)
            else:
                self.current = LocalKerasModel(model, self._source, compiled)
            self._closing = self._closing.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._closing:
            self.current.close()

    def local(self, mode: Mode) -> LocalKerasModel:
        if isinstance(self.current, KerasModel):
            self.current.close()
            self.current = LocalKerasModel(
                self._model, self._source, for_local(self._backend, self._model, self._source, mode)
            )
        return self.current


def _check(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise HetepsError(
            f"Give `fit` a compiled Keras model, not {type(model).__name__}. For a function, use `train`."
        )
    compatibility.check_compiled(model)
    if tables_in(model):
        raise Unsupported("heteps.Embedding in the simulator", "Use keras.layers.Embedding there.")
    optimizer = variables.inner_optimizer(model.optimizer)
    if optimizer is not model.optimizer:
        raise Unsupported("loss scaling in the simulator", "Compile with auto_scale_loss=False.")
    if optimizer and optimizer.use_ema:
        raise Unsupported("use_ema in the simulator", "Leave it out.")
    if optimizer and int(private.raw_iterations(optimizer)):
        raise Unsupported("simulating with an optimizer that has made steps", "Compile the model with a new one.")


def _check_for_servers(model: Any) -> None:
    if model.optimizer.gradient_accumulation_steps:  # each worker would need a sum of its own
        raise Unsupported("gradient_accumulation_steps in the simulator", 'Leave it out, or use mode="local".')
