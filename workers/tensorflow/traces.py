"""A model's `train_step` as a `tf.function` for each shape of batch, or with `run_eagerly` as a plain call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.workers.keras.private import global_seed_state
from heteps.workers.keras.sources import Arrays, Source
from heteps.workers.tensorflow import private

_MOST_STATIC_TRACES = 6


class TracedStep(ABC):
    """The traces of a step, and what it does to the model's weights. Making one builds whatever is not built yet.

    The step takes some `scalars`, of these types, before the arrays of its batch.
    """

    def __init__(self, model: Any, source: Source, scalars: Sequence[str] = (), *, jit_compile: bool) -> None:
        self._model, self._source, self._scalars = model, source, scalars
        self.written: set[int] = set()
        self.only_read: set[int] = set()
        self._log_names: list[str] = []
        self._calls: dict[object, Callable[[list[Any]], Any]] = {}
        self._assigned: list[Any] = []  # every variable that the first trace may write
        if model.run_eagerly:
            self._inspect_eagerly()
        else:
            self._traced = tf.function(self._run, autograph=False, jit_compile=jit_compile)
            self._inspect(self._specialize(tuple(array.shape for array in source.sample)))

    @abstractmethod
    def _run(self, *inputs: Any) -> list[Any]:
        """The step itself, on tensors."""

    @abstractmethod
    def _dry_run(self, batch: list[Any]) -> None:
        """Run the step eagerly, but make no update."""

    def _call(self, arrays: Arrays, scalars: Sequence[float] = (), *, usual: bool) -> list[Any]:
        inputs = [private.tensor(array) for array in (*map(np.array, scalars, self._scalars), *arrays)]
        outputs: list[Any] = self._run(*inputs) if self._model.run_eagerly else self._function(arrays, usual)(inputs)
        return outputs

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Put back the variables that steps within this context change."""
        model, variables = self._model, self._assigned
        if model.run_eagerly:
            seeds = [state] if (state := global_seed_state()) is not None else []
            of_optimizer = model.optimizer.variables if model.optimizer else []
            variables = [*model.variables, *model.metrics_variables, *of_optimizer, *seeds]
        before = [variable.numpy() for variable in variables]
        try:
            with private.restoring_iterations():
                yield
        finally:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)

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
        specs = [*(tf.TensorSpec((), dtype) for dtype in self._scalars), *map(tf.TensorSpec, shapes, types)]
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
        self._assigned = [variable for variable in function.variables if id(variable.handle) in written]

    def _inspect_eagerly(self) -> None:
        """Find what an eager step writes, since it has no graph: run it on the sample, and undo what it changed."""
        model, batch = self._model, [private.tensor(array) for array in self._source.sample]
        if not model.built and type(model).call is not keras.Model.call:
            with model.distribute_strategy.scope():
                model(keras.utils.unpack_x_y_sample_weight(self._source.nest(batch))[0])
        if model.trainable_weights and model.optimizer and not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        before = {id(weight): weight.numpy() for weight in model.weights}
        with self._undone():
            self._dry_run(batch)
            for index, weight in enumerate(model.weights):
                if id(weight) in before and not np.array_equal(before[id(weight)], weight.numpy()):
                    self.written.add(index)


def packed(numbers: list[Any]) -> Any:
    """The numbers, unrounded, as one vector: every operation and every output costs microseconds of each step."""
    tensors = [tf.convert_to_tensor(number) for number in numbers]
    if all(tensor.dtype == tf.float32 and tensor.shape.rank == 0 for tensor in tensors):
        return tf.stack(tensors)
    return tf.concat([tf.reshape(tf.cast(tensor, tf.float64), [-1]) for tensor in tensors], 0)


def _relaxed(array: NDArray[Any], sample: NDArray[Any]) -> tuple[int | None, ...]:
    """The array's shape, left open in the batch dimension and wherever it differs from the sample's."""
    sizes = zip(array.shape[1:], sample.shape[1:], strict=True)
    return None, *(size if size == first else None for size, first in sizes)
