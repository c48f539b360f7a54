"""The model's own `train_step`, as a function that returns the update and does not make it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.errors import Unsupported
from heteps.workers.keras import private
from heteps.workers.keras.sources import Arrays, Source

_MOST_STATIC_TRACES = 6


class Outcome(NamedTuple):
    gradients: list[NDArray[np.float32]]  # one for each of `Step.trained`
    rate: float | None  # None if the step made no update, as under accumulation or after an overflow
    counts: bool  # it added to `optimizer.iterations`
    metrics: NDArray[np.float64]  # this worker's metric variables, end to end
    logs: dict[str, Any]  # tensors


class Step:
    """The exchange comes after the function, never inside it, where it would race with reads of the weights.

    Making one builds whatever of the model, its metrics and its optimizer is not built yet.
    """

    def __init__(self, strategy: Any, model: Any, source: Source) -> None:
        self._strategy, self._model, self._source = strategy, model, source
        self.optimizer = private.inner(model.optimizer)
        self.trained: list[int] = []  # positions in `model.weights`
        self.written: set[int] = set()  # those that the step may assign
        self.only_read: set[int] = set()
        self._log_names: list[str] = []
        self._calls: dict[object, Callable[[list[Any]], Any]] = {}
        self._carriers: dict[object, Any] = {}
        self._iteration_type = private.raw_iterations(self.optimizer).dtype.name
        for optimizer in (model.optimizer, self.optimizer):
            private.adopt(optimizer, strategy)
        if model.run_eagerly:
            self._rehearse()
        else:
            self._traced = tf.function(self._run, autograph=False, jit_compile=bool(model.jit_compile))
            self._inspect(self._specialize(tuple(array.shape for array in source.sample)))

    def __call__(self, iteration: int, arrays: Arrays, *, usual: bool) -> Outcome:
        inputs = [private.tensor(array) for array in (np.array(iteration, self._iteration_type), *arrays)]
        numbers, *rest = self._run(*inputs) if self._model.run_eagerly else self._function(arrays, usual)(inputs)
        values, count = private.view(numbers).astype(np.float64), len(self.trained)
        updated, rate, counted = values[:3].tolist()
        gradients = [private.view(gradient) for gradient in rest[:count]]
        logs = dict(zip(self._log_names, rest[count:], strict=True))
        return Outcome(gradients, rate if updated else None, bool(counted), values[3:], logs)

    def _function(self, arrays: Arrays, usual: bool) -> Callable[[list[Any]], Any]:
        """The first few `usual` batches have static shapes, as in Keras. Others share a trace, so few are made."""
        shapes: tuple[tuple[int | None, ...], ...] = tuple(array.shape for array in arrays)
        if shapes not in self._calls:
            relaxed = tuple(
                (
                    None,
                    *(size if size == first else None for size, first in zip(shape[1:], sample.shape[1:], strict=True)),
                )
                for shape, sample in zip(shapes, self._source.sample, strict=True)
            )
            if not usual or len(self._calls) >= _MOST_STATIC_TRACES or any(None in shape[1:] for shape in relaxed):
                shapes = relaxed
            if shapes not in self._calls:
                self._specialize(shapes)
        return self._calls[shapes]

    def _specialize(self, shapes: tuple[tuple[int | None, ...], ...]) -> Any:
        types = [private.tensor(array[:1]).dtype for array in self._source.sample]
        specs = map(tf.TensorSpec, ((), *shapes), (self._iteration_type, *types))
        function = self._traced.get_concrete_function(*specs)
        self._calls[shapes] = private.flat_caller(function)
        return function

    def _inspect(self, function: Any) -> None:
        handles = [id(weight.value.handle) for weight in self._model.weights]
        written = private.written_handles(function)
        # Any use but a plain read, such as a gather, may move a variable into memory of its own.
        touched = {
            id(handle)
            for handle, inside in function.graph.captures
            if any(op.type != "ReadVariableOp" for op in inside.consumers())
        }
        self.written = {index for index, handle in enumerate(handles) if handle in written}
        self.only_read = {index for index, handle in enumerate(handles) if handle not in touched}

    def _rehearse(self) -> None:
        """An eager step has no graph to look at. It is run once on a sample, and what it changed is put back."""
        model, inputs = self._model, [private.tensor(array) for array in self._source.sample]
        if not model.built and type(model).call is not keras.Model.call:
            with self._strategy.scope():
                model(keras.utils.unpack_x_y_sample_weight(self._source.nest(inputs))[0])
        if model.trainable_weights and not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        before = {id(variable): variable.numpy() for variable in (*model.variables, *model.optimizer.variables)}
        self._run(tf.zeros((), self._iteration_type), *inputs)
        trainable = {id(weight) for weight in model.trainable_weights}
        self.trained = [index for index, weight in enumerate(model.weights) if id(weight) in trainable]
        for index, weight in enumerate(model.weights):
            if id(weight) in before and not np.array_equal(before[id(weight)], weight.numpy()):
                self.written.add(index)
        for variable in (*model.variables, *model.optimizer.variables):
            if id(variable) in before:
                variable.assign(before[id(variable)])

    def _run(self, iteration: Any, *batch: Any) -> list[Any]:
        model, graph = self._model, None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        updates: list[tuple[Any, dict[object, Callable[[], Any]]]] = []

        def take(update: private.Update) -> None:
            values = {"updated": tf.constant(1.0), "rate": tf.cast(update.rate, tf.float32)} | self._dense(update)
            updates.append((update.optimizer, {key: self._carry(key, value, graph) for key, value in values.items()}))

        private.set_iterations(self.optimizer, iteration)
        with self._strategy.extended.taking_updates(take):
            logs = _flatten(self._strategy.run(model.train_step, args=(self._source.nest(batch),)) or {})
        if len(updates) > 1 or (graph and not updates) or any(used is not self.optimizer for used, _ in updates):
            raise Unsupported(
                f"a train_step that applies {len(updates)} optimizer update(s)",
                "Apply the optimizer given to `compile`, once. For several optimizers, write a custom loop.",
            )
        values = {key: read() for _, carried in updates for key, read in carried.items()}
        if "updated" in self._carriers:
            self._carriers["updated"].assign(0.0)
        if graph:
            self.trained = [key for key in values if isinstance(key, int)]
        gradients = [values[i] if i in values else tf.zeros(model.weights[i].shape) for i in self.trained]
        self._log_names = list(logs)
        counted = private.raw_iterations(self.optimizer) - iteration
        numbers = [
            values.get("updated", 0.0),
            values.get("rate", 0.0),
            tf.cast(counted, tf.float32),
            *model.metrics_variables,
        ]
        return [_packed(numbers), *gradients, *map(tf.convert_to_tensor, logs.values())]

    def _dense(self, update: private.Update) -> dict[Any, Any]:
        positions = {id(weight.value): index for index, weight in enumerate(self._model.weights)}
        gradients = {}
        for gradient, variable in update.pairs:
            if id(variable) not in positions:
                raise Unsupported(
                    f"training {variable.name}, which is no weight of the model", "Create it with `add_weight`."
                )
            if positions[id(variable)] in gradients:
                raise Unsupported(f"two gradients for {variable.name} in one update", "Add them first.")
            gradients[positions[id(variable)]] = private.dense(gradient, variable)
        return gradients

    def _carry(self, key: object, value: Any, graph: Any) -> Callable[[], Any]:
        """A way to read `value` in the step's own graph. From a condition or a nested function it takes a variable."""
        if graph is None or tf.compat.v1.get_default_graph() is graph:
            return lambda: value
        if key not in self._carriers:
            with tf.init_scope():
                self._carriers[key] = private.local_variable(value.shape)
        self._carriers[key].assign(value)
        read: Callable[[], Any] = self._carriers[key].read_value
        return read


def _packed(numbers: list[Any]) -> Any:
    """One vector that holds each exactly. Every operation and every output costs microseconds of each step."""
    tensors = [tf.convert_to_tensor(number) for number in numbers]
    if all(tensor.dtype == tf.float32 and tensor.shape.rank == 0 for tensor in tensors):
        return tf.stack(tensors)
    return tf.concat([tf.reshape(tf.cast(tensor, tf.float64), [-1]) for tensor in tensors], 0)


def _flatten(logs: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in logs.items():
        flat.update(_flatten(value) if isinstance(value, dict) else {name: value})
    return flat
