"""Compiles hot loops with Numba, and holds the small functions that they share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
# Kernels convert unsigned numbers with this, since Numba makes floats of mixed arithmetic.
to_int64 = cast(Callable[[Any], int], np.int64)


def kernel(function: F) -> F:
    """Compiles a function to run without the GIL, and caches the machine code on disk."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # Numba found no folder that it may write its cache to.
        return cast(F, numba.njit(nogil=True)(function))


def inline_kernel(function: F) -> F:
    """Compiles a function that is inlined into the kernels that call it.

    It must allocate nothing, because reference counting of arrays is turned off for speed.
    """
    return cast(F, numba.njit(forceinline=True, _nrt=False)(function))


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, table: Any, row: Any) -> Any:
    """In a kernel, `prefetch(table, row)` starts to load that row into the processor's cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(table)(context, builder, arguments[0])
        index = [
            context.cast(builder, arguments[1], row, numba.intp),
            context.get_constant(numba.intp, 0),
        ]
        address = cgutils.get_item_pointer(context, builder, table, array, index)
        # The flags tell LLVM that this is data, which will be written, and soon.
        flags = [cgutils.int32_t(flag) for flag in (1, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *flags])

    return numba.void(table, row), emit


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Returns a read-only view, so that Numba need not compile a kernel for writable arrays too."""
    view = array.view()
    view.flags.writeable = False
    return view


@inline_kernel
def code_point(data: Bytes, at: int) -> tuple[int, int]:
    """Returns the code point that starts at `at` in valid UTF-8, and where the next one starts."""
    lead = to_int64(data[np.uint64(at)])
    if lead < 0x80:
        return lead, at + 1
    if lead < 0xE0:
        size = 2
    elif lead < 0xF0:
        size = 3
    else:
        size = 4
    point = lead & (0x7F >> size)
    for following in range(at + 1, at + size):
        point = (point << 6) | (to_int64(data[np.uint64(following)]) & 0x3F)
    return point, at + size
