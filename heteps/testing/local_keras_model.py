"""One Keras model that stands in for every worker's in local mode: each step borrows it, with the worker's state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from heteps.protocol.messages.base import Logs
from heteps.protocol.messages.leases import EpochResult
from heteps.testing.local_models import LocalModel
from heteps.testing.models import Indices
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Exchange, Update
from heteps.workers.keras import logs
from heteps.workers.keras.mode import ForLocal
from heteps.workers.keras.sources import ArraySource
from heteps.workers.leases import Batch
from heteps.workers.local.replica import FlatWeights
from heteps.workers.tensorflow import private
from heteps.workers.tensorflow.backend import TensorFlowBinding


class _Replica(FlatWeights):
    """One worker's weights, and the values of its optimizers' variables."""

    def __init__(self, exchange: Exchange, state: list[Any]) -> None:
        super().__init__(exchange)
        self.state, self.steps, self._first = state, 0, state

    def mend(self) -> None:
        self.state, self.steps = self._first, 0


class LocalKerasModel(LocalModel[_Replica]):
    """A Keras model with its own `train_step`. After `close` its optimizers are as they were."""

    def __init__(self, model: Any, source: ArraySource, compiled: ForLocal) -> None:
        self._model, self._source, (self._step, shared) = model, source, compiled
        super().__init__([each.described for each in shared])
        TensorFlowBinding(shared, self.initial).capture()
        self._shown = self.buffers()
        self._binding = TensorFlowBinding(shared, self._shown)
        self._step.optimizers.start({})
        self._state = list(map(private.tf_variable, self._step.optimizers.variables()))
        self._first = [variable.read_value() for variable in self._state]
        self._weights = {index: shared[index] for index in self.initial.gradients}
        specs = [tf.TensorSpec([self.layout.pushed_size // 4]), *map(tf.TensorSpec.from_tensor, self._first)]
        self._load = private.flat_caller(tf.function(self._traced_load, autograph=False).get_concrete_function(*specs))
        self._save = private.flat_caller(tf.function(self._traced_save, autograph=False).get_concrete_function())
        self._last: dict[str, Any] = {}
        model.reset_metrics()
        self._metrics = logs.metric_state(model)

    def close(self) -> None:
        for variable, value in zip(self._state, self._first, strict=True):
            variable.assign(value)
        self._step.optimizers.start({})

    def replica(self, exchange: Exchange) -> _Replica:
        return _Replica(exchange, self._first)

    def local_step(self, replica: _Replica, batch: Batch, indices: Indices, iteration: int, reference: int) -> Update:
        optimizers = self._step.optimizers
        self._load([private.tensor(replica.weights.copy()), *replica.state])
        optimizers.follow(iteration, replica.steps)
        optimizers.scale_rates(batch.epoch.batch_size / reference)
        metrics, self._last = self._step(self._source.select(indices), usual=False)
        weights, *replica.state = self._save([])
        replica.weights[:], replica.steps = private.view(weights), replica.steps + 1
        added, self._metrics = metrics - self._metrics, metrics
        return Update(0.0, len(indices), metrics=added.tobytes())

    def logs(self, result: EpochResult) -> Logs:
        merged, self._metrics = logs.of_job(self._model, result.metrics, self._last)
        return merged

    @contextmanager
    def showing(self, buffers: Buffers) -> Iterator[Any]:
        """The model holds the weights too, and may be evaluated."""
        self._shown.weight_bytes[:] = buffers.weight_bytes
        self._binding.load()
        self._binding.constrain()
        yield self._model.get_weights()
        self._metrics = logs.metric_state(self._model)

    def _traced_load(self, flat: Any, *state: Any) -> Any:
        for index, (variable, described, constraint) in self._weights.items():
            start = self.layout.offsets[index] // 4
            value = tf.reshape(flat[start : start + described.nbytes // 4], described.shape)
            variable.assign(constraint(value) if constraint else value)
        for variable, value in zip(self._state, state, strict=True):
            variable.assign(value)
        return tf.constant(0)

    def _traced_save(self) -> list[Any]:
        parts, end = [], 0
        for index in sorted(self._weights, key=self.layout.offsets.__getitem__):
            start, (variable, described, _) = self.layout.offsets[index] // 4, self._weights[index]
            parts += [np.zeros(start - end, np.float32), tf.reshape(variable.value, [-1])]
            end = start + described.nbytes // 4
        flat = tf.concat([*parts, np.zeros(self.layout.pushed_size // 4 - end, np.float32)], 0)
        return [flat, *(variable.read_value() for variable in self._state)]
