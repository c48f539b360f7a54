"""A model's own `train_step`, compiled into a function that returns the update and does not apply it."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.errors import Unsupported
from heteps.optimizers.kernels import Floats
from heteps.workers.keras.backend import StepResult
from heteps.workers.keras.private import raw_iterations, trained_by
from heteps.workers.keras.sources import Arrays, Source
from heteps.workers.keras.variables import inner_optimizer
from heteps.workers.tensorflow import private

_MOST_STATIC_TRACES = 6
_NOT_SHARED = tf.VariableAggregation.ONLY_FIRST_REPLICA  # a custom loop leaves such a variable to each worker


class CompiledStep:
    """The `TrainStep` of TensorFlow: a `tf.function` for each shape of batch, or with `run_eagerly` a plain call.

    The exchange with the servers comes after the function. Inside it, it would race with reads of the weights.
    """

    def __init__(self, strategy: Any, model: Any, source: Source) -> None:
        self._strategy, self._model, self._source = strategy, model, source
        self.optimizer = inner_optimizer(model.optimizer)
        self._iterations = raw_iterations(self.optimizer)
        self.trained: list[int] = []
        self.written: set[int] = set()
        self.only_read: set[int] = set()
        self._log_names: list[str] = []
        self._calls: dict[object, Callable[[list[Any]], Any]] = {}
        self._carriers: dict[object, Any] = {}
        self._iteration_type = self._iterations.dtype
        for optimizer in (model.optimizer, self.optimizer):
            private.adopt(optimizer, strategy)
        if model.run_eagerly:
            self._dry_run()
        else:
            self._traced = tf.function(self._run, autograph=False, jit_compile=bool(model.jit_compile))
            self._inspect(self._specialize(tuple(array.shape for array in source.sample)))

    def __call__(self, iteration: int, arrays: Arrays, *, usual: bool) -> StepResult:
        inputs = [private.tensor(array) for array in (np.array(iteration, self._iteration_type), *arrays)]
        numbers, *rest = self._run(*inputs) if self._model.run_eagerly else self._function(arrays, usual)(inputs)
        values, count = private.view(numbers).astype(np.float64), len(self.trained)
        updated, rate, counted = values[:3].tolist()
        gradients = [private.view(gradient) for gradient in rest[:count]]
        logs = dict(zip(self._log_names, rest[count:], strict=True))
        return StepResult(gradients, rate if updated else None, bool(counted), values[3:], logs)

    def flush(self, iteration: int) -> tuple[list[Floats], float]:
        """The optimizer's update from its accumulated gradients, had this iteration's batch added nothing."""
        updates: list[private.OptimizerUpdate] = []
        known, weights = {id(weight) for weight in trained_by(self.optimizer)}, self._model.weights
        trained = [weights[index] for index in self.trained if id(weights[index]) in known]
        self._iterations.assign(iteration)
        with self._strategy.extended.taking_updates(updates.append):
            self._strategy.run(lambda: self.optimizer.apply([tf.zeros(weight.shape) for weight in trained], trained))
        found = self._dense(updates[0])
        gradients = [found[index] if index in found else tf.zeros(weights[index].shape) for index in self.trained]
        return [private.view(gradient) for gradient in gradients], float(tf.cast(updates[0].rate, tf.float32))

    def _function(self, arrays: Arrays, usual: bool) -> Callable[[list[Any]], Any]:
        """The trace for a batch. The first few `usual` shapes get static ones, as in Keras. Others share one."""
        shapes: tuple[tuple[int | None, ...], ...] = tuple(array.shape for array in arrays)
        if shapes not in self._calls:
            relaxed = tuple(map(_relaxed, arrays, self._source.sample))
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
        """Find from the graph which weights the step writes, and which it only reads."""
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

    def _dry_run(self) -> None:
        """Find what an eager step writes, since it has no graph: run it on the sample, and undo what it changed."""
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

        def take(update: private.OptimizerUpdate) -> None:
            values = {"updated": tf.constant(1.0), "rate": tf.cast(update.rate, tf.float32)} | self._dense(update)
            updates.append((update.optimizer, {key: self._carry(key, value, graph) for key, value in values.items()}))

        self._iterations.assign(iteration)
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
        counted = self._iterations.value.read_value() - iteration
        numbers = [values.get("updated", 0.0), values.get("rate", 0.0), tf.cast(counted, tf.float32)]
        return [_packed([*numbers, *model.metrics_variables]), *gradients, *map(tf.convert_to_tensor, logs.values())]

    def _dense(self, update: private.OptimizerUpdate) -> dict[Any, Any]:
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
        """A reader of `value` for the step's own graph. One from a condition or inner function goes by a variable."""
        if graph is None or tf.compat.v1.get_default_graph() is graph:
            return lambda: value
        if key not in self._carriers:
            with tf.init_scope():
                self._carriers[key] = tf.Variable(tf.zeros(value.shape), trainable=False, aggregation=_NOT_SHARED)
        self._carriers[key].assign(value)
        read: Callable[[], Any] = self._carriers[key].read_value
        return read


def _relaxed(array: NDArray[Any], sample: NDArray[Any]) -> tuple[int | None, ...]:
    """The array's shape, left open in the batch dimension and wherever it differs from the sample's."""
    sizes = zip(array.shape[1:], sample.shape[1:], strict=True)
    return None, *(size if size == first else None for size, first in sizes)


def _packed(numbers: list[Any]) -> Any:
    """The numbers, unrounded, as one vector: every operation and every output costs microseconds of each step."""
    tensors = [tf.convert_to_tensor(number) for number in numbers]
    if all(tensor.dtype == tf.float32 and tensor.shape.rank == 0 for tensor in tensors):
        return tf.stack(tensors)
    return tf.concat([tf.reshape(tf.cast(tensor, tf.float64), [-1]) for tensor in tensors], 0)


def _flatten(logs: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in logs.items():
        flat.update(_flatten(value) if isinstance(value, dict) else {name: value})
    return flat
