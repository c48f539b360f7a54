"""The variables of the model in a safetensors file. Only its header is read, so that may be all that is there."""

from pathlib import Path
from typing import Annotated

import msgspec

from heteps.config.units import show_bytes
from heteps.errors import HetepsError
from heteps.optimizers.plain import Frozen
from heteps.optimizers.rule import Rule
from heteps.protocol.layout import Variable

_MOST_HEADER_BYTES = 100_000_000  # as in the format's own library
_MOST_ELEMENTS = 10**13
_TRAINED = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}  # the bytes of an element in the file
_LFS_POINTER = b"version "

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class _Tensor(msgspec.Struct):
    """An entry of the header."""

    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Count, _Count]


def variables_in(path: Path, rule: Rule) -> list[Variable]:
    """Floats of 16 bits and more follow `rule`, as the float32 that is exchanged. Other tensors are frozen bytes."""
    variables = [_variable(path, name, tensor, rule) for name, tensor in _header(path).items()]
    if not any(variable.nbytes and variable.rule.pushed for variable in variables):
        raise HetepsError(f"{path} has no floating-point weights to train. Give the file of a model that has.")
    return variables


def _variable(path: Path, name: str, tensor: _Tensor, rule: Rule) -> Variable:
    size = tensor.data_offsets[1] - tensor.data_offsets[0]
    if tensor.dtype in _TRAINED:
        variable = Variable(name, tensor.shape, "float32", 4, rule.spec())
        if variable.nbytes // 4 * _TRAINED[tensor.dtype] != size:
            raise _broken(path, f"the shape of {name[:100]!r} does not fit its {size} bytes")
    elif size < 0:
        raise _broken(path, f"{name[:100]!r} ends before it starts")
    else:
        variable = Variable(name, (size,), "uint8", 1, Frozen().spec())
    if variable.nbytes > 4 * _MOST_ELEMENTS:
        raise _broken(path, f"{name[:100]!r} would have {show_bytes(size)}")
    return variable


def _header(path: Path) -> dict[str, _Tensor]:
    try:
        with path.open("rb") as file:
            prefix = file.read(8)
            size = int.from_bytes(prefix, "little")
            text = file.read(size) if size <= _MOST_HEADER_BYTES else None
    except OSError as error:
        raise HetepsError(f"{path} cannot be read: {error.strerror}.") from None
    if prefix == _LFS_POINTER:
        raise HetepsError(f"{path} is only a pointer of Git LFS. Fetch the file with `git lfs pull`.")
    if text is None:
        raise _broken(path, f"its header would have {show_bytes(size)}")
    if len(prefix) < 8 or len(text) < size:
        raise _broken(path, "it ends inside its header" if prefix else "it is empty")
    try:
        entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        return {name: msgspec.json.decode(entry, type=_Tensor) for name, entry in entries.items()}
    except (ValueError, RecursionError) as error:
        raise _broken(path, f"its header is not valid ({error})") from None


def _broken(path: Path, why: str) -> HetepsError:
    return HetepsError(f"{path} is not a safetensors file: {why}. Save or download it again.")
