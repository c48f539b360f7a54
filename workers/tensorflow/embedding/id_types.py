"""Checks that the types which ids pass through, on their way to a table, keep different ids apart.

A float rounds large ids to their neighbours, and a narrow integer wraps them. Either would make ids share a row.
A float that cannot hold the table's range is refused as such. Where ids reach the table in a wider type, their path
is traced back through the graph, and their values are checked at each lookup: small ids come to no harm.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.errors import HetepsError
from heteps.workers.tensorflow import private

# Each float holds every whole number up to this one, to which the next is rounded.
_EXACT = {tf.bfloat16: 1 << 8, tf.float16: 1 << 11, tf.float32: 1 << 24, tf.float64: 1 << 53}
_WAY_OUT = (
    'Give the ids as integers, in an input of their own: keras.Input(shape, dtype="int64"). Keras casts float64 '
    "data to float32, and under mixed precision its layers cast floats to 16 bits."
)

# The operations of TensorFlow that a path is traced through. Any other, such as a division, makes new ids.
_MOVING = {  # every value of the result is a value of the first input, or near it
    *("Cast", "Identity", "EnsureShape", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Tile"),
    *("StridedSlice", "Slice", "GatherV2", "SplitV", "Unpack", "Pad", "PadV2", "BroadcastTo", "ReverseV2"),
    *("Round", "Rint", "Floor", "Ceil", "Minimum", "Maximum", "ClipByValue"),
}
_COMBINING = {  # with the inputs that may be ids
    **dict.fromkeys(("Pack", "AddV2", "Sub", "Mul", "FloorMod", "AsString", "StringJoin"), slice(None)),
    **dict.fromkeys(("StringToHashBucketFast", "StringToHashBucketStrong"), slice(None)),
    **dict.fromkeys(("Split", "Select", "SelectV2"), slice(1, None)),
    "ConcatV2": slice(-1),
    "LookupTableFindV2": slice(1, 2),
}
_HASHING = ("FloorMod", "StringToHashBucketFast", "StringToHashBucketStrong")
# The same as `_MOVING`, among the layers and operations of Keras.
_MOVING_IN_KERAS = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "ExpandDims", "GetItem", "Split", "Unstack")


class Bounds(NamedTuple):
    """The range that the values of one tensor must keep to, for a type on their path to keep them apart."""

    dtype: Any
    low: int
    high: int

    def check(self, table: str, values: NDArray[Any]) -> None:
        if not values.size or not (values.min() < self.low or values.max() > self.high):
            return
        value = values[(values < self.low) | (values > self.high)].flat[0]
        harm = "rounds" if self.dtype.is_floating else "wraps"
        raise HetepsError(
            f"The ids of the table '{table}' pass through {self.dtype.name}, which {harm} those outside {self.low:,} "
            f"to {self.high:,}, so they would share rows. One of them is about {np.float64(value):,.0f}. {_WAY_OUT}"
        )


def check_type(table: str, size: int | None, dtype: Any) -> None:
    """Refuse a type of ids that cannot hold those of a table with `size` rows, or with no bound."""
    if dtype == tf.string and size:
        raise HetepsError(f"The table '{table}' was given strings. Make its input_dim None to allow them.")
    if dtype.is_floating and not size:
        raise HetepsError(
            f"The table '{table}' was given {dtype.name} keys, which would merge large ids. "
            'Start the model with keras.Input(shape, dtype="int64"), or dtype="string".'
        )
    if size and size - 1 > _EXACT.get(dtype, size):
        raise HetepsError(
            f"The table '{table}' has ids up to {size - 1:,}, but gets them through {dtype.name}, which would merge "
            f"large ids: those above {_EXACT[dtype]:,}. {_WAY_OUT}"
        )


def check_symbolic(table: str, size: int | None, ids: Any) -> None:
    """`check_type` for the ids of a Functional model that is being built, and for any type that they are cast from.

    Only an input or a cast is believed. Other layers, such as a Lambda, may declare a float and return integers.
    """
    given = ids.dtype
    while ids is not None:
        maker, source = private.keras_origin(ids)
        if maker in ("InputLayer", "Cast") and (size or ids.dtype == given):
            check_type(table, size, tf.as_dtype(ids.dtype))
        ids = source if maker in _MOVING_IN_KERAS else None


def bounds_on_path(ids: Any, size: int | None) -> list[tuple[Any, Bounds]]:
    """The tensors to check at each lookup of these `ids`, which are in the graph that is being built."""
    found: dict[tuple[str, Bounds], Any] = {}
    for tensor, bounds in _trace(ids):
        if not (tensor is ids and size and bounds.dtype.is_floating and size - 1 <= _EXACT[bounds.dtype]):
            found[tensor.name, bounds] = tensor
    return [(_readable(tensor), bounds) for (_, bounds), tensor in found.items()]


def _trace(ids: Any) -> Iterator[tuple[Any, Bounds]]:
    """Follow ids back to where they come from.

    A float's values are checked where they were last moved to. So columns of a matrix that hold no ids are left out.
    """
    waiting, seen = [(ids, False)], set()
    while waiting:
        moved, hashed = waiting.pop()
        if (moved.name, hashed) in seen:
            continue
        seen.add((moved.name, hashed))
        tensor = moved
        while True:
            if tensor.dtype in _EXACT:
                yield moved, Bounds(tensor.dtype, 1 - _EXACT[tensor.dtype], _EXACT[tensor.dtype] - 1)
            if (op := tensor.op).type not in _MOVING:
                break
            source = op.inputs[0]
            if tensor.dtype.is_integer and tensor.dtype.size < source.dtype.size and not hashed:  # a hash may wrap
                yield source, Bounds(tensor.dtype, tensor.dtype.min, tensor.dtype.max)
            tensor = source
        if op.type in _COMBINING and not (op.type == "Mul" and tensor.dtype.is_floating):  # that may scale down
            waiting += [(each, hashed or op.type in _HASHING) for each in list(op.inputs)[_COMBINING[op.type]]]


def _readable(tensor: Any) -> Any:
    """The tensor in a type whose values NumPy compares exactly with the bounds."""
    return tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor
