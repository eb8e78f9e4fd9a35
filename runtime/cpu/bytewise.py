"""LLVM IR for vectors of bytes, four to a lane, in the best instructions that the target has."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from llvmlite import ir

from runtime.cpu.machine import I32, call
from runtime.cpu.target import BYTE_PRODUCTS, LANES
from runtime.cpu.vectors import FLOATS, WORDS, emit_load

I8, I16 = ir.IntType(8), ir.IntType(16)
BYTES = ir.VectorType(I8, 4 * LANES)
_PAIRS = ir.VectorType(I16, 2 * LANES)
LARGEST_INPUT = 127
LARGEST_MULTIPLIER = 4096  # With more, a strip's sum could overflow 32 bits.
# A multiplier is a float32, or an int16 twice over: widening maddubs' sums multiplies for free.
MULTIPLIER_IS_PAIR = BYTE_PRODUCTS == "maddubs"
TABLE_SIZE = 16

_X86 = "llvm.x86.avx512" if LANES == 16 else "llvm.x86.avx2"
_MULTIPLY_BYTES = f"{_X86}.pmaddubs.w.512" if LANES == 16 else f"{_X86}.pmadd.ub.sw"
_MULTIPLY_PAIRS = f"{_X86}.pmaddw.d.512" if LANES == 16 else f"{_X86}.pmadd.wd"
_SHUFFLE = f"{_X86}.pshuf.b.512" if LANES == 16 else f"{_X86}.pshuf.b"


def fitted(values: range) -> range:
    """These weights, all moved by the same amount into the range that `emit_dots` takes."""
    if BYTE_PRODUCTS in ("vnni", "maddubs"):
        return range(len(values))
    return values if values[-1] < 128 else range(-128, 128)


def limits_pairs(values: range) -> bool:
    """Whether two neighbouring inputs must not add up to more than 128. Their products with such
    large weights would overflow the 16 bits that maddubs has for them.
    """
    return BYTE_PRODUCTS == "maddubs" and values[-1] > 127


def emit_dots(
    builder: Any,
    weights: Sequence[Any],
    rows: Sequence[Sequence[Any]],
    values: range,
    multipliers: Sequence[Any],
) -> list[Any]:
    """For each row and lane, the sum of the products of the lane's bytes in all these vectors,
    times the row's multiplier, in float32. Inputs are signed; weights are among `fitted` values.

    The rows advance together, so that no instruction waits for the one just before it.
    """
    if MULTIPLIER_IS_PAIR:
        return _dots_by_pairs(builder, weights, rows, values, multipliers)
    totals = [WORDS(None)] * len(rows)
    for step, weight in enumerate(weights):
        totals = [
            _add_dot(builder, total, weight, row[step])
            for total, row in zip(totals, rows, strict=True)
        ]
    return [
        builder.fmul(builder.sitofp(total, FLOATS), builder.bitcast(multiplier, FLOATS))
        for total, multiplier in zip(totals, multipliers, strict=True)
    ]


def _dots_by_pairs(
    builder: Any,
    weights: Sequence[Any],
    rows: Sequence[Sequence[Any]],
    values: range,
    multipliers: Sequence[Any],
) -> list[Any]:
    run = max(2**15 // (2 * values[-1] * LARGEST_INPUT), 1)  # steps whose sum fits in 16 bits
    totals = [WORDS(None)] * len(rows)
    for first in range(0, len(weights), run):
        sums = [_PAIRS(None)] * len(rows)
        for step in range(len(weights))[first : first + run]:
            for index, row in enumerate(rows):
                products = call(builder, _MULTIPLY_BYTES, _PAIRS, weights[step], row[step])
                sums[index] = builder.add(sums[index], products)
        for index, multiplier in enumerate(multipliers):
            pair = builder.bitcast(multiplier, _PAIRS)
            wide = call(builder, _MULTIPLY_PAIRS, WORDS, sums[index], pair)
            totals[index] = builder.add(totals[index], wide)
    return [builder.sitofp(total, FLOATS) for total in totals]


def _add_dot(builder: Any, total: Any, weight: Any, x: Any) -> Any:
    if BYTE_PRODUCTS == "vnni":
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, weight, x)
    if BYTE_PRODUCTS == "sdot":
        return _by_halves(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total, weight, x)
    return builder.add(total, _dot_by_shifts(builder, weight, x))


def _dot_by_shifts(builder: Any, weight: Any, x: Any) -> Any:
    def byte(vector: Any, index: int) -> Any:
        at_top = builder.shl(builder.bitcast(vector, WORDS), WORDS(24 - 8 * index))
        return builder.ashr(at_top, WORDS(24))

    return reduce(builder.add, [builder.mul(byte(weight, n), byte(x, n)) for n in range(4)])


def emit_code_pairs(builder: Any, address: Any) -> Any:
    """Reads two bytes for each lane, as int16."""
    return builder.sext(emit_load(builder, address, ir.VectorType(I8, 2 * LANES)), _PAIRS)


def dot_code_pairs(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Each lane of `a` and `b` is two int16, whose products are added to the lane's int32."""
    a, b = (builder.bitcast(side, _PAIRS) for side in (a, b))
    if BYTE_PRODUCTS in ("vnni", "maddubs"):
        return builder.add(total, call(builder, _MULTIPLY_PAIRS, WORDS, a, b))
    products = builder.mul(*(builder.sext(side, ir.VectorType(I32, 2 * LANES)) for side in (a, b)))
    even, odd = (
        builder.shuffle_vector(products, products, WORDS(list(range(first, 2 * LANES, 2))))
        for first in range(2)
    )
    return builder.add(total, builder.add(even, odd))


def emit_lookup(builder: Any, table: Sequence[int], codes: Any) -> Any:
    """Each code's entry in a table of up to TABLE_SIZE bytes."""
    entries = [*table, *[0] * (TABLE_SIZE - len(table))]
    repeated = BYTES(entries * (BYTES.count // TABLE_SIZE))
    if BYTE_PRODUCTS in ("vnni", "maddubs"):
        return call(builder, _SHUFFLE, BYTES, repeated, codes)
    if BYTE_PRODUCTS == "sdot":
        return _by_halves(builder, "llvm.aarch64.neon.tbl1.v16i8", repeated, codes)
    found = BYTES(None)
    for code, entry in enumerate(table):
        found = builder.select(builder.icmp_unsigned("==", codes, BYTES(code)), BYTES(entry), found)
    return found


def _by_halves(builder: Any, intrinsic: str, *vectors: Any) -> Any:
    """NEON's registers hold half of a vector. The result has the first argument's type."""

    def lanes(start: int, count: int) -> Any:
        return ir.VectorType(I32, count)(list(range(start, start + count)))

    results = []
    for half in range(2):
        sizes = [vector.type.count // 2 for vector in vectors]
        own = [
            builder.shuffle_vector(vector, vector, lanes(half * size, size))
            for vector, size in zip(vectors, sizes, strict=True)
        ]
        results.append(call(builder, intrinsic, own[0].type, *own))
    return builder.shuffle_vector(*results, lanes(0, vectors[0].type.count))
