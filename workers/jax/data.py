"""Arrays in memory as the data of an epoch."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from heteps.errors import HetepsError
from heteps.workers.loop.data import ComputedBatches, Data, Wanted, some_labels
from heteps.workers.order import MOST_LISTED, SEEDS, Indices, Permutation


class _Range:
    """A `range` as an array of its numbers, which takes no memory."""

    dtype = np.dtype(np.intp)

    def __init__(self, numbers: range) -> None:
        self._numbers, self.shape = numbers, (len(numbers),)

    def __getitem__(self, rows: Any) -> Indices:
        return self._numbers.start + self._numbers.step * np.asarray(rows, np.intp)


class ArrayData(Data):
    """Pytrees of arrays, which all have one row for each example.

    It shuffles with `np.random.permutation`, or if that would be long with one seed from `np.random`.
    """

    has_fixed_size = True

    def __init__(self, trees: Sequence[Any], batch_size: int, *, shuffle: bool, drop_last: bool) -> None:
        leaves, self._structure = jax.tree.flatten(tuple(trees))
        self._arrays = [_Range(leaf) if isinstance(leaf, range) else leaf for leaf in leaves]
        lengths = {array.shape[0] if getattr(array, "shape", ()) else None for array in self._arrays}
        if len(lengths) != 1 or (length := lengths.pop()) is None:
            raise HetepsError(
                "Give `epoch` the data as arrays that all have one row for each example. To load batches yourself, "
                "give it range(examples), and load those indices in the step."
            )
        self._length, self._batch_size, self._shuffle, self._drop_last = length, batch_size, shuffle, drop_last

    def draw(self, *, listed: bool = False) -> ComputedBatches:
        length = self._length
        order: Indices | Permutation
        if not self._shuffle:
            order = Permutation(length, 0, shuffle=False)
        elif listed or length <= MOST_LISTED:
            order = np.random.permutation(length)
        else:
            order = Permutation(length, int(np.random.randint(SEEDS, dtype=np.int64)))

        def keys(start: int, stop: int) -> Any:
            return order[start:stop]

        return ComputedBatches(keys, length, self._batch_size, drop_last=self._drop_last)

    def checksum(self, *, listed: bool = False) -> int:
        """Of the integers, such as labels. Machines may round floats differently."""
        whole = (array for array in self._arrays if jax.numpy.issubdtype(array.dtype, np.integer))
        return zlib.crc32(repr([some_labels(array, listed=listed) for array in whole]).encode())

    def load(self, batch: Wanted, upcoming: Iterator[Wanted]) -> Any:
        return jax.tree.unflatten(self._structure, [array[batch.keys] for array in self._arrays])
