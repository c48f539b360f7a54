"""Long arrays that Keras would convert whole before the first step, and that heteps converts batch by batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heteps.workers.order import MOST_LISTED


class Converted:
    """An array whose rows are computed from those of `base` as they are taken."""

    def __init__(self, base: NDArray[Any], convert: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        self.base, self._convert, first = base, convert, convert(base[:1])
        self.dtype, self.ndim, self.shape = first.dtype, first.ndim, (len(base), *first.shape[1:])
        self.nbytes = base.nbytes  # that reading it all would read

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> NDArray[Any]:
        return self._convert(np.asarray(self.base[rows]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Keras takes anything that has this for an array."""
        return np.asarray(self[:], dtype)


def is_long(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.ndim > 0 and len(array) > MOST_LISTED
