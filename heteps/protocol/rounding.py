"""The rounding of local mode's changes and replies, with error feedback (Seide et al., "1-Bit SGD", 2014).

Both ends of a link keep the same *base*: the weights as far as they have told each other. A message is a rounded
difference from the base, and both add it to theirs. What the rounding has left out is thus part of the next one.

With 8 or 4 bits, a block of values is its largest magnitude as a float32, and then each value as a whole number of
127ths or 7ths of that. With 2 bits, it is the mean magnitudes of its larger and of its smaller values as bfloat16, and
then for each value which of them it gets, and its sign. With 16 bits the values are bfloat16, and with 32 exact.
"""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from heteps.optimizers.kernels import Floats, all_finite, checksum, kernel
from heteps.protocol.compression import BLOCK, from_bf16, to_bf16
from heteps.protocol.memory import ALIGNMENT, Buffer, allocate

Bits = Literal[2, 4, 8, 16, 32]

EXACT: Bits = 32
_SMALLEST = np.float32(1e-30)  # a block with no larger magnitude is zeros, since its unit would have no inverse
_UNITS = 1 << 22  # of a block's largest magnitude, so that its sums are of 32-bit integers, which vectorise


def packed_size(size: int, bits: Bits) -> int:
    """The bytes that so many bytes of float32 are rounded to. `size` is a multiple of the layout's alignment."""
    return size * bits // 32 + (4 * -(-size // (4 * BLOCK)) if bits < 16 else 0)


def pack_difference(values: Buffer, base: Buffer, packed: Buffer, bits: Bits) -> None:
    """Round `values - base` into `packed`, and add the result to `base`. `packed` may be the start of `values`."""
    _pack(values.view(np.float32), base.view(np.float32), packed, bits)


def unpack(packed: Buffer, values: Buffer, base: Buffer | None, bits: Bits) -> None:
    """Put a rounded difference in `values`, and add it to any `base`. `packed` may be the start of `values`."""
    _unpack(packed, values.view(np.float32), (values[:0] if base is None else base).view(np.float32), bits)


def replace_base(values: Buffer, base: Buffer) -> None:
    """Make exact `values` the base, and leave their difference from the old one in their place."""
    _replace(values.view(np.float32), base.view(np.float32))


def fingerprint(bases: list[Buffer]) -> int:
    """A checksum by which the two ends find out whether their bases are the same."""
    return sum(int(checksum(base.view(np.uint32))) for base in bases) % (1 << 62)


@cache
def load_kernels() -> None:
    """Load the kernels that an exchange needs, or compile them, which takes seconds.

    Workers do not wait for replies, so left to the first push, that would let them drift apart for hundreds of steps.
    """
    values, base = allocate(ALIGNMENT), allocate(ALIGNMENT)
    all_finite(values.view(np.uint32))
    pack_difference(values, base, values, EXACT)
    unpack(values, values, base, EXACT)
    replace_base(values, base)
    fingerprint([base])


@kernel
def _replace(values: Floats, base: Floats) -> None:
    for i in range(values.size):
        values[i], base[i] = values[i] - base[i], values[i]


@kernel
def _block_of(packed: NDArray[np.uint8], start: int, count: int, bits: int) -> NDArray[np.uint8]:
    """The bytes of the block of `count` values that begins with value `start`."""
    header = 4 if bits < 16 else 0
    first = start * bits // 8 + start // BLOCK * header
    return packed[first : first + header + count * bits // 8]


@kernel
def _encode(values: Floats, block: NDArray[np.uint8], bits: int) -> None:
    if bits == 32:
        exact = block.view(np.float32)
        for i in range(values.size):
            exact[i] = values[i]
    elif bits == 16:
        to_bf16(values.view(np.uint32), block.view(np.uint16))
    else:
        magnitudes, largest = values.view(np.uint32), np.uint32(0)
        for i in range(values.size):
            largest = max(largest, np.uint32(magnitudes[i] & 0x7FFFFFFF))
        block[:4].view(np.uint32)[0] = largest
        top, levels, half = block[:4].view(np.float32)[0], block[4:].view(np.int8), values.size // 2
        inverse = np.float32((1 << bits - 1) - 1) / top if top > _SMALLEST else np.float32(0)
        if bits == 2:
            _encode_two_bits(values, block, np.float32(_UNITS) / top if top > _SMALLEST else np.float32(0))
        elif bits == 8:
            for i in range(values.size):
                levels[i] = np.int32(np.rint(values[i] * inverse))
        else:  # a byte has a value of each half of the block
            second = values[half:]
            for i in range(half):
                levels[i] = np.int32(np.rint(values[i] * inverse)) & 15 | np.int32(np.rint(second[i] * inverse)) << 4


@kernel
def _encode_two_bits(values: Floats, block: NDArray[np.uint8], inverse: np.float32) -> None:
    """Each value gets the mean of its class, so the error is smaller than the block however the values lie.

    If any is 0, all the smaller ones get 0. So rounding never moves a weight that training has left alone.
    """
    total = zeros = larger_total = larger_count = np.int32(0)
    for i in range(values.size):
        total = np.int32(total + np.int32(abs(values[i]) * inverse))
        zeros = np.int32(zeros + (values[i] == 0))
    # The first is the best for normally distributed values. The second keeps a few large ones from lagging behind.
    limit = np.int32(max((0.77 if zeros else 1.25) * total / values.size, 0.3 * _UNITS))
    for i in range(values.size):
        units = np.int32(abs(values[i]) * inverse)
        larger_total = np.int32(larger_total + (units if units > limit else 0))
        larger_count = np.int32(larger_count + (units > limit))
    header, codes, unit = block[:4], block[4:], 1 / inverse if inverse else 0.0
    header.view(np.float32)[0] = 0 if zeros else unit * (total - larger_total) / (values.size - larger_count)
    smaller = header.view(np.uint32)[0] >> 16
    header.view(np.float32)[0] = unit * larger_total / max(int(larger_count), 1)
    header.view(np.uint16)[0], codes[:] = smaller, 0
    for quarter in range(4):  # a byte has a value of each quarter of the block
        part = values[quarter * codes.size :]
        for i in range(codes.size):
            code = np.int32(np.int32(abs(part[i]) * inverse) > limit) | np.int32(part[i] < 0) << 1
            codes[i] |= np.uint8(code << 2 * quarter)


@kernel
def _decode_two_bits(block: NDArray[np.uint8], values: Floats) -> None:
    header, codes = block[:4].view(np.uint32)[0], block[4:]
    smaller, larger = np.uint32(header << 16), np.uint32(header & 0xFFFF0000)
    for quarter in range(4):
        part = values[quarter * codes.size :].view(np.uint32)
        for i in range(codes.size):
            code = np.uint32(codes[i] >> 2 * quarter)
            part[i] = np.uint32((larger if code & 1 else smaller) | (code & 2) << 30)


@kernel
def _decode(block: NDArray[np.uint8], values: Floats, bits: int) -> None:
    if bits == 32:
        exact = block.view(np.float32)
        for i in range(values.size):
            values[i] = exact[i]
    elif bits == 16:
        from_bf16(block.view(np.uint16), values.view(np.uint32))
    elif bits == 2:
        _decode_two_bits(block, values)
    else:
        unit, levels = block[:4].view(np.float32)[0] / np.float32((1 << bits - 1) - 1), block[4:].view(np.int8)
        if bits == 8:
            for i in range(values.size):
                values[i] = np.float32(levels[i]) * unit
        else:
            second = values[values.size // 2 :]
            for i in range(second.size):
                values[i] = np.float32(np.int32((levels[i] & 15 ^ 8) - 8)) * unit
                second[i] = np.float32(np.int32(levels[i] >> 4)) * unit


@kernel
def _pack(values: Floats, base: Floats, packed: NDArray[np.uint8], bits: int) -> None:
    room = np.empty(BLOCK, np.float32)
    for start in range(0, values.size, BLOCK):
        given, old = values[start : start + BLOCK], base[start : start + BLOCK]
        difference, block = room[: given.size], _block_of(packed, start, given.size, bits)
        for i in range(given.size):
            difference[i] = given[i] - old[i]
        _encode(difference, block, bits)
        _decode(block, difference, bits)
        for i in range(given.size):
            old[i] += difference[i]


@kernel
def _unpack(packed: NDArray[np.uint8], values: Floats, base: Floats, bits: int) -> None:
    """It goes from the last block to the first, so that no block is overwritten before it is read."""
    room = np.empty(BLOCK, np.float32)
    for start in range((values.size - 1) // BLOCK * BLOCK, -1, -BLOCK):
        target, old = values[start : start + BLOCK], base[start : start + BLOCK]
        _decode(_block_of(packed, start, target.size, bits), room[: target.size], bits)
        for i in range(target.size):
            target[i] = room[i]
        for i in range(old.size):
            old[i] += room[i]
