"""Compiles hot loops with Numba, and holds the steps that they share."""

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
# In a kernel, mixing signed and unsigned numbers would give floats.
wide = cast(Callable[[Any], int], np.int64)


def kernel(function: F) -> F:
    """A loop that runs without the GIL, and is compiled once for each installation."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # there is no folder in which to keep it
        return cast(F, numba.njit(nogil=True)(function))


def step(function: F) -> F:
    """A part of a kernel. It allocates nothing, so it need not count references to arrays."""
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
        flags = [cgutils.int32_t(flag) for flag in (1, 3, 1)]  # to write, soon, data
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *flags])

    return numba.void(table, row), emit


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Read-only and writable arrays are two types to Numba, which would compile for each."""
    view = array.view()
    view.flags.writeable = False
    return view


@step
def code_point(data: Bytes, at: int) -> tuple[int, int]:
    """The code point that starts at `at` in valid UTF-8, and where the next one starts."""
    lead = wide(data[np.uint64(at)])
    if lead < 0x80:
        return lead, at + 1
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    point = lead & (0x7F >> size)
    for following in range(at + 1, at + size):
        point = (point << 6) | (wide(data[np.uint64(following)]) & 0x3F)
    return point, at + size
