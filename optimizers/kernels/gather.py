"""The copy of many NumPy arrays into one flat array, in one call however many there are.

Python needs about 0.3 µs to look at an array, and Numba as long to take one as an argument. So a kernel is given the
address of a tuple, and reads its arrays through the fields that NumPy's C interface has (`PyArrayObject`).
"""

import math
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from heteps.optimizers.kernels import stripes
from heteps.optimizers.kernels.compilation import kernel
from heteps.optimizers.kernels.intrinsics import pointer
from heteps.optimizers.kernels.vectors import scan

Words = NDArray[np.int64]

_WORD = struct.calcsize("P")
_HEAD, _ITEMS = object.__basicsize__, tuple.__basicsize__  # the bytes before an array's fields, and a tuple's items
_TYPE = -1  # the last word of any object's head
_DATA, _NDIM, _DIMENSIONS, _DTYPE, _FLAGS = 0, 1, 2, 5, 6  # the words of an array's fields
_PLAIN = 0x0101  # the flags of one that is contiguous and aligned
_FLOAT32 = np.dtype(np.float32)


class Gather:
    """The copy of float32 arrays of these shapes into a flat `target`, each to the element that `starts` has for it."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], starts: Sequence[int], target: NDArray[np.uint32]) -> None:
        self._shapes, self._target = list(shapes), target
        self._expected = np.array([number for shape in shapes for number in (len(shape), *shape)], np.int64)
        self._starts = np.array(starts, np.int64)
        self._stops = self._starts + np.array([math.prod(shape) for shape in shapes], np.int64)
        if self._starts.min(initial=0) < 0 or self._stops.max(initial=0) > target.size:
            raise ValueError("An array's place lies outside the target.")

    def __call__(self, arrays: Sequence[Any]) -> bool:
        """Copy, and return whether no value is NaN or infinite. Other shapes or types raise ValueError."""
        held = tuple(arrays)
        if (sources := self._addresses(held)) is None:
            held = tuple(map(_plain, held))
            if (sources := self._addresses(held)) is None:
                raise ValueError(f"The arrays have the shapes {[a.shape for a in held]}, and not {self._shapes}.")
        return all(stripes.run(self._target.size, self._stripe, sources, held))

    def _stripe(self, start: int, stop: int, sources: Words, held: object) -> bool:
        """`held` keeps the arrays alive for as long as another thread copies, even if the caller is interrupted."""
        return _copy(start, stop, sources, self._starts, self._stops, self._target)

    def _addresses(self, arrays: tuple[Any, ...]) -> Words | None:
        if len(arrays) != len(self._shapes):
            return None
        found = np.empty(len(arrays), np.int64)
        return (
            found if _locate(id(arrays) + _ITEMS, _HEAD, id(np.ndarray), id(_FLOAT32), self._expected, found) else None
        )


def _plain(given: Any) -> NDArray[np.float32]:
    array = np.require(np.asarray(given), requirements=["C_CONTIGUOUS", "ALIGNED"])
    if array.dtype != _FLOAT32:
        raise ValueError(f"An array holds {array.dtype}, and not float32.")
    return array.view(_FLOAT32)


@partial(kernel, nogil=False)  # so that no other thread changes an array meanwhile
def _locate(items: int, head: int, kind: int, dtype: int, expected: Words, sources: Words) -> bool:
    """Find each array's data, if all are plain. `expected` has each one's number of dimensions, and then those."""
    at = 0
    for n in range(sources.size):
        fields = pointer(items, np.intp)[n] + head
        words, ndim = pointer(fields, np.intp), expected[at]
        if words[_TYPE] != kind or words[_DTYPE] != dtype or pointer(fields + _NDIM * _WORD, np.intc)[0] != ndim:
            return False
        if pointer(fields + _FLAGS * _WORD, np.intc)[0] & _PLAIN != _PLAIN:
            return False
        for axis in range(ndim):
            if pointer(words[_DIMENSIONS], np.intp)[axis] != expected[at + 1 + axis]:
                return False
        sources[n], at = words[_DATA], at + 1 + ndim
    return True


@kernel
def _copy(start: int, stop: int, sources: Words, starts: Words, stops: Words, target: NDArray[np.uint32]) -> bool:
    """Fill one stripe of the target."""
    finite = True
    for n in range(sources.size):
        first, last = max(start, starts[n]) - starts[n], min(stop, stops[n]) - starts[n]
        if first < last:
            finite &= scan(first, last, numba.carray(pointer(sources[n], np.uint32), last), target[starts[n] :])
    return finite
