"""TensorFlow as the back end of `fit`, and the binding of its variables."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.optimizers.kernels import Floats
from heteps.workers.buffers import Buffers
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.binding import VariableBinding
from heteps.workers.keras.fingerprint.samples import mixed
from heteps.workers.keras.sources import Source
from heteps.workers.keras.variables import SharedVariable
from heteps.workers.tensorflow import private
from heteps.workers.tensorflow.embedding.tables import DeclaredTables, attach_tables, uses_tables
from heteps.workers.tensorflow.local_step import CompiledLocalStep
from heteps.workers.tensorflow.sources import DatasetSource, FileSource, sampled
from heteps.workers.tensorflow.sources import Files as Files
from heteps.workers.tensorflow.step import CompiledStep

_SMALL = 1 << 16  # elements: padding so many costs next to nothing


class TensorFlowBinding(VariableBinding):
    """The binding of tf.Variables. One on the CPU can live in the buffer, through DLPack."""

    def __init__(self, shared: Sequence[SharedVariable], buffers: Buffers) -> None:
        super().__init__(shared, buffers)
        self._variables = [private.tf_variable(each.variable) for each in shared]
        self._on_cpu = ["CPU" in variable.device for variable in self._variables]
        self._copying: set[int] = set()  # the variables that are known to copy on read

    def read(self, index: int) -> NDArray[Any]:
        return np.asarray(private.view(private.read(self._variables[index])))

    def read_part(self, index: int, first: int, into: Floats) -> None:
        variable, size = self._variables[index], self._buffers.weights[index].size
        if self._cuts_large(index, into) and index in self._copying:
            rows, first = self._rows(index, first, into.size)
            into[:] = private.view(variable.sparse_read(rows)).reshape(-1)[first : first + into.size]
        elif self._on_cpu[index] or into.size == size:
            into[:] = self.read(index).reshape(-1)[first : first + into.size]
        else:
            into[:] = private.view(tf.reshape(private.read(variable), [-1])[first : first + into.size])

    def add_part(self, index: int, first: int, values: Floats) -> None:
        """Zeros pad the part to the whole variable, unless that would cost a CPU too much."""
        variable, held = self._variables[index], self._buffers.weights[index]
        cuts_large = self._cuts_large(index, values)
        if cuts_large and self._copies_on_read(index):
            rows, first = self._rows(index, first, values.size)
            variable.scatter_add(tf.IndexedSlices(_padded(values, first, (rows.size, *held.shape[1:])), rows))
        elif cuts_large and not self._shares_memory(index):  # a scatter would make it copy on every read from now on
            self.read(index).reshape(-1)[first : first + values.size] += values
        elif self._on_cpu[index] or values.size == held.size:
            private.add(variable, _padded(values, first, held.shape))
        else:  # so that no zeros cross to the device
            with tf.device(variable.device):
                padded = tf.pad(private.tensor(values), [[first, held.size - first - values.size]])
                private.add(variable, tf.reshape(padded, held.shape))

    def _cuts_large(self, index: int, part: Floats) -> bool:
        """Whether it is less than the whole of a large variable in main memory."""
        return self._on_cpu[index] and self._buffers.weights[index].size > max(_SMALL, part.size)

    def _copies_on_read(self, index: int) -> bool:
        """TensorFlow does so for good once it has updated single rows of a variable, as of an `Embedding`."""
        if index not in self._copying and not np.may_share_memory(self.read(index), self.read(index)):
            self._copying.add(index)
        return index in self._copying

    def _shares_memory(self, index: int) -> bool:
        """After `a.assign(b)`, as for a target network, both have one buffer until TensorFlow writes to either."""
        weights = self._buffers.weights
        alike = (other for other, each in enumerate(weights) if each.shape == weights[index].shape and other != index)
        return any(
            np.may_share_memory(self.read(index), self.read(each)) for each in alike if each not in self._copying
        )

    def _rows(self, index: int, first: int, size: int) -> tuple[NDArray[np.intp], int]:
        """The rows that hold so many elements from the `first` on, and its position in them."""
        held = self._buffers.weights[index]
        width = held.size // len(held)
        return np.arange(first // width, -(-(first + size) // width)), first % width

    def _write(self, index: int, value: NDArray[Any]) -> None:
        self._variables[index].assign(private.tensor(value) if value.dtype == np.float32 else value, read_value=False)

    def write_slot(self, slot: Any, value: Floats) -> None:
        slot.assign(private.tensor(value))

    def _constrain(self, index: int, constraint: Callable[[Any], Any]) -> None:
        self._variables[index].assign(constraint(self._variables[index].read_value()))

    def _alias(self, index: int) -> bool:
        variable, held = self._variables[index], self._buffers.weights[index]
        if tf.DeviceSpec.from_string(variable.device).device_type != "CPU" or not held.size or not held.ndim:
            return False
        variable.assign(tf.experimental.dlpack.from_dlpack(held.__dlpack__()), read_value=False)
        return self.read(index).ctypes.data == held.ctypes.data


def _padded(values: Floats, first: int, shape: tuple[int, ...]) -> Any:
    """A tensor of that shape, with the values from the element `first` on, and zeros elsewhere."""
    if values.size == math.prod(shape):
        return private.tensor(values.reshape(shape))
    padded = np.zeros(shape, np.float32)
    padded.reshape(-1)[first : first + values.size] = values
    return private.tensor(padded)


class TensorFlowBackend:
    """The `Backend` of one strategy."""

    only_local, kinds_of_data = None, "arrays, a PyDataset or a Dataset"
    bind, tables, attach_tables = TensorFlowBinding, DeclaredTables, staticmethod(attach_tables)
    compile_local, uses_tables = CompiledLocalStep, staticmethod(uses_tables)

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def view(self, value: Any) -> NDArray[Any] | None:
        if isinstance(value, keras.Variable):
            value = value.value.read_value()
        return private.view(value) if isinstance(value, tf.Tensor) else None

    def source(self, arguments: FitArguments) -> Source | None:
        if isinstance(arguments.x, tf.data.Dataset):
            return DatasetSource(self.view, arguments)
        return FileSource(self.view, arguments) if isinstance(arguments.x, Files) else None

    def batches(self, data: Any) -> Callable[[], Iterator[Any]] | None:
        return partial(sampled, data) if isinstance(data, tf.data.Dataset) else None

    def lookup_checksum(self, value: Any) -> int | None:
        if not isinstance(value, tf.lookup.StaticHashTable):
            return None
        try:
            keys, values = map(_hashes, value.export())
        except tf.errors.OpError:  # it has not been filled
            return 0
        return int(mixed(keys ^ values >> np.uint64(1)).sum())

    def compile(self, model: Any, source: Source) -> CompiledStep:
        return CompiledStep(self._strategy, model, source)


def _hashes(column: Any) -> NDArray[np.uint64]:
    if column.dtype == tf.string:
        column = tf.strings.to_hash_bucket_fast(column, 1 << 62)
    return mixed(column.numpy().astype(np.int64).view(np.uint64))
