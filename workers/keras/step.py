"""The model's own `train_step`, traced into a function that returns the update and does not make it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.errors import Unsupported
from heteps.workers.keras import private
from heteps.workers.keras.feed import ArrayFeed


class Outcome(NamedTuple):
    gradients: list[NDArray[np.float32]]  # one for each of `Step.trained`
    rate: float
    metrics: NDArray[np.float64]  # this worker's metric variables, end to end
    logs: dict[str, Any]  # tensors


class Step:
    """The exchange comes after the function, never inside it, where it would race with reads of the weights."""

    def __init__(self, strategy: Any, model: Any, feed: ArrayFeed, size: int) -> None:
        self._strategy, self._model, self._feed = strategy, model, feed
        self.trained: list[int] = []  # positions in `model.weights`
        self._log_names: list[str] = []
        self._calls: dict[int | None, Callable[[list[Any]], Any]] = {}
        self._iteration_type = model.optimizer.iterations.dtype
        self._traced = tf.function(self._trace, autograph=False, jit_compile=bool(model.jit_compile))
        private.adopt(model.optimizer, strategy)
        function = self._specialize(size)

        handles = [id(weight.value.handle) for weight in model.weights]
        written = private.written_handles(function)
        # Any use but a plain read, such as a gather, may move a variable into memory of its own.
        touched = {
            id(handle)
            for handle, inside in function.graph.captures
            if any(op.type != "ReadVariableOp" for op in inside.consumers())
        }
        self.written = {index for index, handle in enumerate(handles) if handle in written}
        self.only_read = {index for index, handle in enumerate(handles) if handle not in touched}

    def __call__(self, iteration: int, rows: NDArray[np.intp], *, usual: bool) -> Outcome:
        """A batch of the `usual` size has a static shape, as in Keras. All others share one trace."""
        size = len(rows) if usual or len(rows) in self._calls else None
        if size not in self._calls:
            self._specialize(size)
        inputs = [private.tensor(np.array(iteration, self._iteration_type)), *self._feed.take(rows)]
        numbers, *rest = self._calls[size](inputs)
        values, count = private.view(numbers), len(self.trained)
        gradients = [private.view(gradient) for gradient in rest[:count]]
        return Outcome(gradients, float(values[0]), values[1:], dict(zip(self._log_names, rest[count:], strict=True)))

    def _specialize(self, size: int | None) -> Any:
        specs = [tf.TensorSpec((size, *spec.shape[1:]), spec.dtype) for spec in self._feed.specs]
        function = self._traced.get_concrete_function(tf.TensorSpec((), self._iteration_type), *specs)
        self._calls[size] = private.flat_caller(function)
        return function

    def _trace(self, iteration: Any, *batch: Any) -> list[Any]:
        model = self._model
        private.set_iterations(model.optimizer, iteration)
        with self._strategy.extended.taking_updates() as updates:
            logs = self._strategy.run(model.train_step, args=(self._feed.nest(list(batch)),))
        if len(updates) != 1 or updates[0].optimizer is not model.optimizer:
            raise Unsupported(
                f"a train_step that applies {len(updates)} optimizer update(s)",
                "Apply the optimizer given to `compile`, once, to at least one trainable weight.",
            )
        gradients = self._by_position(updates[0])
        self.trained = list(gradients)
        flat_logs = _flatten(logs or {})
        self._log_names = list(flat_logs)
        numbers = [tf.cast(updates[0].rate, tf.float32), *model.metrics_variables]
        packed = tf.concat([tf.reshape(tf.cast(number, tf.float64), [-1]) for number in numbers], 0)
        return [packed, *gradients.values(), *map(tf.convert_to_tensor, flat_logs.values())]

    def _by_position(self, update: private.Update) -> dict[int, Any]:
        positions = {id(weight.value): index for index, weight in enumerate(self._model.weights)}
        gradients = {}
        for gradient, variable in update.pairs:
            if id(variable) not in positions:
                raise Unsupported(
                    f"training {variable.name}, which is no weight of the model",
                    "Create it with `add_weight`.",
                )
            dense = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
            if dense.graph is not tf.compat.v1.get_default_graph() or positions[id(variable)] in gradients:
                raise Unsupported(
                    f"a train_step that updates {variable.name} twice, or in a condition or a nested tf.function",
                    "Apply the optimizer once, in the body of an undecorated `train_step`.",
                )
            gradients[positions[id(variable)]] = tf.broadcast_to(dense, variable.shape)
        return gradients


def _flatten(logs: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in logs.items():
        flat.update(_flatten(value) if isinstance(value, dict) else {name: value})
    return flat
