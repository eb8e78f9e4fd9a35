"""A float32 vector type for Numba, in portable LLVM IR: every CPU gets the same kernels."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from runtime.cpu.machine import I32, call, kernel
from runtime.cpu.target import LANES

Vector: TypeAlias = Any

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = VectorType()


def emit_splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_larger_magnitude(builder: Any, a: Any, b: Any) -> Any:
    """Without their signs, floats are in the same order as their bits, and NaNs come last."""
    x, y = (builder.and_(builder.bitcast(each, WORDS), WORDS(0x7FFFFFFF)) for each in (a, b))
    return builder.bitcast(builder.select(builder.icmp_signed(">", x, y), x, y), FLOATS)


def _emit_narrow(builder: Any, value: Any) -> Any:
    """float32 to bfloat16, to nearest even. Works on a scalar or a vector."""
    is_vector = isinstance(value.type, ir.VectorType)
    word = WORDS if is_vector else I32
    half = SHORTS if is_vector else ir.IntType(16)
    bits = builder.bitcast(value, word)
    odd = builder.and_(builder.lshr(bits, word(16)), word(1))
    rounded = builder.add(bits, builder.add(odd, word(0x7FFF)))
    rounded = builder.select(builder.fcmp_ordered("==", value, value), rounded, word(0x7FC00000))
    return builder.trunc(builder.lshr(rounded, word(16)), half)


def _operation(result: Any, parameters: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns, for an `emit` that takes the builder and the arguments."""
    return result(*parameters), lambda _c, builder, _s, arguments: emit(builder, *arguments)


def _define_operator(python: Callable[..., Any], instruction: str) -> None:
    type_callable(python)(lambda _: lambda a, b: VECTOR if a == b == VECTOR else None)
    lower_builtin(python, VectorType, VectorType)(
        lambda _c, builder, _s, arguments: getattr(builder, instruction)(*arguments)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _operation(VECTOR, (types.float32,), emit_splat)


@intrinsic
def load(_: Any, source: Any) -> Any:
    """Reads a vector, widening it if the source holds bfloat16."""

    def emit(builder: Any, address: Any) -> Any:
        if source.dtype == types.float32:
            return emit_load(builder, address, FLOATS)
        halves = emit_load(builder, address, SHORTS)
        return builder.bitcast(builder.shl(builder.zext(halves, WORDS), WORDS(16)), FLOATS)

    return _operation(VECTOR, (source,), emit)


@intrinsic
def nearest(_: Any, value: Any) -> Any:
    """The nearest integers, for values under 2^22. Adding so much leaves no bits for a fraction."""
    large = FLOATS(1.5 * 2**23)
    return _operation(VECTOR, (value,), lambda b, x: b.fsub(b.fadd(x, large), large))


def _store(target: Any, value_type: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        stored = _emit_narrow(builder, value) if target.dtype == types.uint16 else value
        if target.dtype in (types.int8, types.int16):
            word, code = I32, ir.IntType(target.dtype.bitwidth)
            if value_type == VECTOR:
                word, code = WORDS, ir.VectorType(code, LANES)
            stored = builder.trunc(builder.fptosi(value, word), code)
        builder.store(stored, builder.bitcast(address, stored.type.as_pointer()), align=1)

    return _operation(types.void, (target, value_type), emit)


@intrinsic
def store(_: Any, target: Any, value: Any) -> Any:
    """Writes a vector, rounding it for bfloat16. For int8 and int16 it must hold integers."""
    return _store(target, VECTOR)


@intrinsic
def store_one(_: Any, target: Any, value: Any) -> Any:
    return _store(target, types.float32)


@intrinsic
def load_one(_: Any, source: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        value = builder.load(address)
        if source.dtype == types.float32:
            return value
        return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), ir.FloatType())

    return _operation(types.float32, (source,), emit)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _operation(VECTOR, (a, b, c), emit_multiply_add)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _operation(VECTOR, (a, b), _emit_maximum)


@intrinsic
def larger_magnitude(_: Any, a: Any, b: Any) -> Any:
    """Unlike `maximum`, it keeps a NaN."""
    return _operation(VECTOR, (a, b), _emit_larger_magnitude)


@intrinsic
def first_lanes(_: Any, count: Any, first: Any, rest: Any) -> Any:
    """`count` lanes of one vector, and the rest of another."""

    def emit(builder: Any, count: Any, first: Any, rest: Any) -> Any:
        inside = builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, count))
        return builder.select(inside, first, rest)

    return _operation(VECTOR, (types.int32, VECTOR, VECTOR), emit)


@intrinsic
def swap_neighbours(_: Any, value: Any) -> Any:
    partners = WORDS([lane ^ 1 for lane in range(LANES)])
    return _operation(VECTOR, (value,), lambda b, x: b.shuffle_vector(x, x, partners))


def _fold(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        for bit in range(LANES.bit_length() - 1):
            partners = WORDS([lane ^ (1 << bit) for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, I32(0))

    return _operation(types.float32, (VECTOR,), emit)


@intrinsic
def lane_sum(_: Any, value: Any) -> Any:
    return _fold(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def lane_maximum(_: Any, value: Any) -> Any:
    return _fold(_emit_maximum)


@intrinsic
def lane_magnitude(_: Any, value: Any) -> Any:
    return _fold(_emit_larger_magnitude)


@intrinsic
def _low_bits_as_exponent(_: Any, value: Any) -> Any:
    def emit(builder: Any, floats: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(floats, WORDS), WORDS(23)), FLOATS)

    return _operation(VECTOR, (VECTOR,), emit)


LOG2_E = np.float32(np.log2(np.e))
# Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
# (2^f - 1) / f on [-0.5, 0.5], highest power first. The error in 2^f is under 3e-7.
_FIT = np.polynomial.Chebyshev.interpolate(
    lambda f: np.log(2) * np.exp2(f / 2) * np.sinc(1j * f * np.log(2) / 2 / np.pi).real,
    deg=4,
    domain=[-0.5, 0.5],
)
_SERIES = tuple(np.float32(c) for c in _FIT.convert(kind=np.polynomial.Polynomial).coef[::-1])


@kernel
def exp2(x: Vector) -> Vector:
    """2^x for x up to 127: exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(splat(-127.0), x)
    rounded = x + splat(_ROUNDER)
    fraction = x - (rounded - splat(_ROUNDER))
    series = splat(_SERIES[0])
    for coefficient in _SERIES[1:]:
        series = multiply_add(series, fraction, splat(coefficient))
    return multiply_add(series, fraction, splat(1.0)) * _low_bits_as_exponent(rounded)
