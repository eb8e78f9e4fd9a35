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
WORD = np.int32(0)
SHORT = np.int16(0)
BYTE = np.int8(0)
INDEX = np.int64(0)
I32, I64 = ir.IntType(32), ir.IntType(64)

# Kernels allocate nothing, so they need no reference counts, which would be contended atomics.
OPTIONS = {"error_model": "numpy", "_nrt": False}
kernel = njit(nogil=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)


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


@intrinsic
def is_byte(_: Any, kind: Any) -> Any:
    """It is known when compiling, so a branch on it costs nothing."""
    return types.boolean(kind), lambda *_: ir.IntType(1)(kind == types.int8)


@intrinsic
def address_of(_: Any, place: Any) -> Any:
    return types.int64(place), lambda _c, builder, _s, given: builder.ptrtoint(given[0], I64)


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
def set_once(_: Any, place: Any, value: Any) -> Any:
    """Stores a value where there is still a zero. Returns whichever is there afterwards."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        outcome = builder.cmpxchg(arguments[0], I64(0), arguments[1], "acq_rel", "acquire")
        old, stored = cgutils.unpack_tuple(builder, outcome, 2)
        return builder.select(stored, arguments[1], old)

    return types.int64(place, types.int64), emit


@intrinsic
def atomic_read(_: Any, counter: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", 8)

    return types.int64(counter), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    """For reading, into the second cache."""
    wanted = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, I32(0), I32(2), I32(1))


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return types.void(address), lambda _c, builder, _s, given: emit_prefetch(builder, *given)


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Calls a `cfunc` that returns nothing, with a tuple's values."""

    def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> None:
        values = cgutils.unpack_tuple(builder, given[1], len(arguments))
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(given[0], function.as_pointer()), values)

    return types.void(address, arguments), emit


@intrinsic
def yield_core(_: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        return call(builder, "sched_yield", I32)

    return types.int32(), emit
