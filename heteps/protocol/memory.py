"""Aligned byte arrays, which hold every weight and gradient that is stored or sent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Buffer = NDArray[np.uint8]

ALIGNMENT = 64
TRANSFER_BYTES = 4 << 20  # the most that one pull, assignment or fetch moves


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(size: int) -> Buffer:
    """Zeroed bytes that start on an aligned address."""
    return _aligned_in(np.zeros(size + ALIGNMENT, np.uint8), size)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that starts on an aligned address, so that a framework can take it over and need not copy it again."""
    copy = _aligned_in(np.empty(array.nbytes + ALIGNMENT, np.uint8), array.nbytes).view(array.dtype)
    copy.reshape(array.shape)[...] = array
    return copy.reshape(array.shape)


def _aligned_in(block: Buffer, size: int) -> Buffer:
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]
