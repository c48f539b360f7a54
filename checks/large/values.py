"""The values of a large tensor, which follow from their positions. No step here holds more than a piece of them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tests.support.errors import HarnessError

Floats = NDArray[np.float32]

OVER_2_GIB = (1 << 29) + 100_003  # elements
OVER_4_GIB = (1 << 30) + 100_003
RATE = 0.25  # the gradient is the initial tensor, so each step takes a quarter of that away, with no rounding

_PERIOD = 1_000_003  # a prime, so that an offset which has wrapped around finds other values
_PIECE = np.arange(1, _PERIOD + 1, dtype=np.float32)


def pieces(count: int, steps: int = 0) -> Iterator[tuple[slice, Floats]]:
    """The tensor after so many steps. Every piece has its number added, so no two are alike."""
    for number, start in enumerate(range(0, count, _PERIOD)):
        piece = (_PIECE[: count - start] + np.float32(number)) * np.float32(1 - RATE * steps)
        yield slice(start, start + piece.size), piece


def fill(tensor: Floats) -> None:
    for where, piece in pieces(tensor.size):
        tensor[where] = piece


def require(tensor: Floats, count: int, steps: int, what: str) -> None:
    """Require that every element is exactly what so many steps make of it."""
    if tensor.shape != (count,):
        raise HarnessError(f"{what} has the shape {tensor.shape}, not ({count},).")
    for where, piece in pieces(count, steps):
        if (wrong := np.flatnonzero(tensor[where] != piece)).size:
            index = where.start + int(wrong[0])
            raise HarnessError(f"{what} has {tensor[index]} at element {index:,}, not {piece[wrong[0]]}.")
