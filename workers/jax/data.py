"""Arrays in memory as the data of an epoch."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from heteps.errors import HetepsError
from heteps.workers.loop.data import Data, Wanted

_COMPARED = 4096  # labels


class ArrayData(Data):
    """Pytrees of arrays, which all have one row for each example. It shuffles with `np.random.permutation`."""

    def __init__(self, trees: Sequence[Any], batch_size: int, *, shuffle: bool, drop_last: bool) -> None:
        self._arrays, self._structure = jax.tree.flatten(tuple(trees))
        lengths = {array.shape[0] if getattr(array, "shape", ()) else None for array in self._arrays}
        if len(lengths) != 1 or (length := lengths.pop()) is None:
            raise HetepsError(
                "Give `epoch` the data as arrays that all have one row for each example. To load batches yourself, "
                "give it np.arange(examples), and load those indices in the step."
            )
        self._length, self._batch_size, self._shuffle, self._drop_last = length, batch_size, shuffle, drop_last

    def draw(self) -> Sequence[Any]:
        order = np.random.permutation(self._length) if self._shuffle else np.arange(self._length)
        stop = self._length - self._length % self._batch_size * self._drop_last
        return [order[start : start + self._batch_size] for start in range(0, stop, self._batch_size)]

    def checksum(self) -> int:
        """Of the integers, such as labels. Machines may round floats differently."""
        whole = (array for array in self._arrays if jax.numpy.issubdtype(array.dtype, np.integer))
        some = (np.ravel(array[:: self._length // _COMPARED + 1])[:_COMPARED].tolist() for array in whole)
        return zlib.crc32(repr(list(some)).encode())

    def load(self, batch: Wanted, upcoming: Iterator[Wanted]) -> Any:
        return jax.tree.unflatten(self._structure, [array[batch.keys] for array in self._arrays])
