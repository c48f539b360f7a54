"""Kernels that make one pass over flat arrays, where NumPy would make several, or a temporary array."""

import numpy as np
from numpy.typing import NDArray

from heteps.optimizers.kernels import stripes
from heteps.optimizers.kernels.compilation import kernel

Floats = NDArray[np.float32]

_EXPONENT = np.uint32(0x7F800000)  # all of these bits are set in NaN and infinity, and in no other float32


def all_finite(bits: NDArray[np.uint32]) -> bool:
    """Whether no float32, given as its bits, is NaN or infinite."""
    return all(stripes.run(bits.size, scan, bits, None))


@kernel
def scan(start: int, stop: int, bits: NDArray[np.uint32], target: NDArray[np.uint32] | None) -> bool:
    """Whether the elements from `start` until `stop` are finite. They are copied to any `target` on the way."""
    worst = np.uint32(0)
    for i in range(np.uint64(start), np.uint64(stop)):
        if target is not None:  # decided when it is compiled
            target[i] = bits[i]
        worst = max(worst, np.uint32(bits[i] & _EXPONENT))
    return bool(worst != _EXPONENT)


@kernel
def same_bytes(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> bool:
    differing = np.uint8(0)
    for i in range(min(first.size, second.size)):
        differing = np.uint8(differing | (first[i] ^ second[i]))
    return bool(first.size == second.size and not differing)


@kernel
def checksum(bits: NDArray[np.uint32]) -> np.uint64:
    """A checksum that runs at the speed of memory. A change to any one word changes it."""
    total = np.uint64(0)
    for i in range(bits.size):
        total += np.uint64(bits[i]) * np.uint64(np.uint32(2 * i + 1))
    return total


@kernel
def blend(mean: Floats, values: Floats, fraction: np.float32) -> None:
    """Move a running mean that `fraction` of the way to `values`."""
    for i in range(mean.size):
        mean[i] += fraction * (values[i] - mean[i])
