"""The encoding of the values that a script shares: plain data and arrays, as msgpack. Nothing is pickled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from heteps.config.units import show_bytes
from heteps.errors import HetepsError

MOST_VALUE_BYTES = 64 << 20

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_ARRAY_KINDS = "biufcSUMm"  # NumPy's codes for booleans, numbers, texts and times


def encode(value: object) -> bytes:
    """Bytes from which `decode` makes an equal value. A framework's tensor becomes a NumPy array."""
    try:
        encoded = msgpack.encode(_tagged(value))
    except RecursionError:
        raise HetepsError("The value contains itself, or is nested too deeply to be shared.") from None
    _check_size(len(encoded))
    return encoded


def decode(encoded: bytes) -> Any:
    return _untagged(msgpack.decode(encoded))


def _tagged(value: Any) -> object:
    """The value in types that msgpack keeps. Every list in the result starts with the name of what it stands for."""
    if isinstance(value, np.generic):
        return ["scalar", _tagged(np.asarray(value))]
    if isinstance(value, str):  # a file's name may hold surrogates, which are no UTF-8
        return str.__str__(value) if value.isascii() else ["text", value.encode(errors="surrogatepass")]
    if value is None or isinstance(value, bool | bytes | float):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() < 64 else ["integer", hex(value)]
    if isinstance(value, Mapping):
        return ["dict", *(_tagged(part) for item in value.items() for part in item)]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, *map(_tagged, value)]
    if isinstance(value, np.ndarray) or (hasattr(value, "__array__") and hasattr(value, "dtype")):
        array = _array(value)
        _check_size(array.nbytes)
        if array.dtype.kind == "O":
            return ["objects", array.shape, *map(_tagged, array.flat)]
        if array.dtype.kind in _ARRAY_KINDS and not np.ma.is_masked(value):
            return ["array", array.shape, array.dtype.str, array.tobytes()]
        raise HetepsError(f"This array of {array.dtype} cannot be shared. Make it a plain one of numbers or texts.")
    raise HetepsError(
        f"A {type(value).__name__} cannot be shared, since heteps pickles nothing. "
        "Share None, numbers, texts, bytes and arrays, or lists, tuples, sets and dicts of those."
    )


def _array(tensor: Any) -> NDArray[Any]:
    """PyTorch's tensors convert only in main memory and with no gradient."""
    try:
        return np.asarray(tensor.detach().cpu() if hasattr(tensor, "detach") else tensor)
    except TypeError:
        raise HetepsError(f"This tensor of {tensor.dtype} cannot be shared. Make it a dense one of float32.") from None


def _untagged(value: Any) -> Any:
    match value:
        case ["scalar", array]:
            return _untagged(array)[()]
        case ["text", content]:
            return content.decode(errors="surrogatepass")
        case ["integer", digits]:
            return int(digits, 16)
        case ["dict", *parts]:
            return dict(zip(map(_untagged, parts[::2]), map(_untagged, parts[1::2]), strict=True))
        case ["objects", shape, *elements]:
            return np.fromiter(map(_untagged, elements), object, len(elements)).reshape(shape)
        case ["array", shape, dtype, content]:
            return np.frombuffer(content, dtype).reshape(shape).copy()
        case [name, *elements]:
            return _COLLECTIONS[name](map(_untagged, elements))
    return value


def _check_size(size: int) -> None:
    if size > MOST_VALUE_BYTES:
        raise HetepsError(
            f"The value takes {show_bytes(size)}, and at most {show_bytes(MOST_VALUE_BYTES)} can be shared. "
            "Share a seed or a file's name, from which each worker makes the rest."
        )
