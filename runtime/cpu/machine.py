"""Raw pointers and atomics for Numba code.

A pointer is typed by an example value: one of those below. A uint16 always holds a bfloat16.
"""

import operator
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

Pointer: TypeAlias = Any
Kind: TypeAlias = Any  # an example value, there for its type

FLOAT = np.float32(0)
BFLOAT = np.uint16(0)
SHORT = np.int16(0)
BYTE = np.int8(0)
I32, I64 = ir.IntType(32), ir.IntType(64)

# Kernels allocate nothing, so they need no reference counts, which would be contended atomics.
kernel = njit(nogil=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emits a call to an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def pointer(_: Any, address: Any, kind: Any) -> Any:
    """From an integer or from a pointer of another kind."""
    result = types.CPointer(kind)

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(arguments[0], context.get_value_type(result))

    return result(address, kind), emit


@type_callable(operator.add)
def _type_advance(_: Any) -> Any:
    def typer(start: Any, count: Any) -> Any:
        if isinstance(start, types.CPointer) and isinstance(count, types.Integer):
            return start(start, types.int64)
        return None

    return typer


@lower_builtin(operator.add, types.CPointer, types.int64)
def _advance(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [arguments[1]])


@intrinsic
def atomic_add(_: Any, counter: Any, amount: Any) -> Any:
    """Returns the old value."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", *arguments, "acq_rel")

    return types.int64(counter, types.int64), emit


@intrinsic
def atomic_read(_: Any, counter: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", 8)

    return types.int64(counter), emit


@intrinsic
def yield_core(_: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        return call(builder, "sched_yield", I32)

    return types.int32(), emit
