"""LLVM intrinsics that Numba lacks. Those that take arrays need contiguous ones."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PREFETCH_DISTANCE = 16  # rows between the one that is prefetched and the one that is used
_CACHE_LINE = 64
_FETCHED_LINES = 2  # the processor follows a longer row by itself


@intrinsic  # type: ignore[untyped-decorator]
def copy(typing: Any, target: Any, source: Any) -> Any:
    """Copy `source` to the start of `target` with memmove. A loop is not vectorised for so few elements."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        into, given = (context.make_array(t)(context, builder, v) for t, v in zip(signature.args, values, strict=True))
        cgutils.raw_memmove(builder, into.data, given.data, given.nitems, given.itemsize)

    return types.void(target, source), emit


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing: Any, array: Any) -> Any:
    """Start reading an array into the cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.bitcast(context.make_array(array)(context, builder, values[0]).data, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(_FETCHED_LINES):
            address = builder.gep(start, [cgutils.int32_t(line * _CACHE_LINE)])
            builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read, to keep, and as data

    return types.void(array), emit


@intrinsic  # type: ignore[untyped-decorator]
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to numbers of that kind."""
    result = types.CPointer(kind.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(address, kind), emit
