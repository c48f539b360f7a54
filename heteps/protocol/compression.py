"""Lossy compression of gradients for slow networks, to bfloat16 or int8. NaN and infinity stay non-finite.

On quantized gradients see Alistarh et al., "QSGD", 2017; on stochastic rounding in training, Gupta et al.,
"Deep Learning with Limited Numerical Precision", 2015.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heteps.optimizers.kernels import kernel

Bytes = NDArray[np.uint8]

BLOCK = 256  # values that share one scale. The packed form of whole blocks can be unpacked by itself

_SIGN, _MAGNITUDE, _INFINITY = np.uint32(0x80000000), np.uint32(0x7FFFFFFF), np.uint32(0x7F800000)
_LARGEST_BF16, _QUIET_NAN = np.uint32(0x7F7F0000), np.uint32(0x7FC00000)
_LEVELS = np.float32(127)


class Codec(NamedTuple):
    """One compression: its packed size for so many bytes of float32, and the kernels that pack and unpack.

    Kernels check no bounds: `packed` must have `size(floats.size)` bytes. If it is no larger, it may begin `floats`.
    """

    size: Callable[[int], int]
    pack: Callable[[Bytes, Bytes, int], None]  # floats, packed, and a seed
    unpack: Callable[[Bytes, Bytes], None]  # packed, floats


@kernel
def to_bf16(bits: NDArray[np.uint32], halves: NDArray[np.uint16]) -> None:
    """Round to the nearest bfloat16, with ties to even. A finite value never rounds to infinity."""
    for i in range(bits.size):
        magnitude = np.uint32(bits[i] & _MAGNITUDE)
        rounded = min(np.uint32(magnitude + 0x7FFF + (magnitude >> 16 & 1)), _LARGEST_BF16)
        special = _INFINITY if magnitude == _INFINITY else _QUIET_NAN
        halves[i] = (bits[i] & _SIGN | (rounded if magnitude < _INFINITY else special)) >> 16


@kernel
def from_bf16(halves: NDArray[np.uint16], bits: NDArray[np.uint32]) -> None:
    for i in range(bits.size):
        bits[i] = np.uint32(halves[i]) << 16


@kernel
def _uniform(counter: np.uint32) -> np.float32:
    """A pseudo-random number between 0 and 1, from the finalizer of Appleby's MurmurHash3, without its last shift.

    It has so few bits that 127 plus it is below 128.
    """
    mixed = np.uint32((counter ^ counter >> 16) * 0x85EBCA6B)
    mixed = np.uint32((mixed ^ mixed >> 13) * 0xC2B2AE35)
    return (np.float32(np.int32(mixed >> 16)) + np.float32(0.5)) / np.float32(1 << 16)


@kernel
def _to_int8(floats: NDArray[np.float32], packed: NDArray[np.int8], seed: int) -> None:
    """Pack each block as its values in 127ths of its largest magnitude, and then that magnitude as a float32.

    Rounding is stochastic, so a value is right on average however small it is. One `seed` always gives the same bytes.
    """
    scale = np.zeros(1, np.uint32)
    for start in range(0, floats.size, BLOCK):
        values, levels = floats[start : start + BLOCK], packed[start // BLOCK * (BLOCK + 4) :]
        bits, largest = values.view(np.uint32), np.uint32(0)
        for i in range(bits.size):
            largest = max(largest, np.uint32(bits[i] & _MAGNITUDE))  # as bits, NaN is the largest of all
        scale[0] = largest
        if 0 < largest < _INFINITY:
            unit = scale.view(np.float32)[0]
            for i in range(values.size):
                levels[i] = np.int8(np.floor(values[i] / unit * _LEVELS + _uniform(np.uint32(seed + start + i))))
        else:
            levels[: values.size] = 0
        levels[values.size : values.size + 4] = scale.view(np.int8)


@kernel
def _from_int8(packed: NDArray[np.int8], floats: NDArray[np.float32]) -> None:
    scale = np.zeros(4, np.int8)
    for start in range(0, floats.size, BLOCK):
        values, levels = floats[start : start + BLOCK], packed[start // BLOCK * (BLOCK + 4) :]
        scale[:] = levels[values.size : values.size + 4]
        unit = scale.view(np.float32)[0]
        for i in range(values.size):
            values[i] = np.float32(levels[i]) / _LEVELS * unit


CODECS: Mapping[str, Codec] = {
    "bf16": Codec(
        lambda size: size // 2,
        lambda floats, packed, seed: to_bf16(floats.view(np.uint32), packed.view(np.uint16)),
        lambda packed, floats: from_bf16(packed.view(np.uint16), floats.view(np.uint32)),
    ),
    "int8": Codec(
        lambda size: size // 4 + 4 * -(-size // (4 * BLOCK)),
        lambda floats, packed, seed: _to_int8(floats.view(np.float32), packed.view(np.int8), seed),
        lambda packed, floats: _from_int8(packed.view(np.int8), floats.view(np.float32)),
    ),
}
