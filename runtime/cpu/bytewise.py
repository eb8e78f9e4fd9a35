"""LLVM IR for vectors of bytes, four to a lane, in the best instructions that the target has."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from llvmlite import ir

from runtime.cpu.machine import I32, call
from runtime.cpu.target import BYTE_PRODUCTS, LANES
from runtime.cpu.vectors import WORDS

I8, I16 = ir.IntType(8), ir.IntType(16)
BYTES = ir.VectorType(I8, 4 * LANES)
_PAIRS = ir.VectorType(I16, 2 * LANES)
LARGEST_INPUT = 127
TABLE_SIZE = 16

_X86 = "llvm.x86.avx512" if LANES == 16 else "llvm.x86.avx2"
_MULTIPLY_BYTES = f"{_X86}.pmaddubs.w.512" if LANES == 16 else f"{_X86}.pmadd.ub.sw"
_MULTIPLY_PAIRS = f"{_X86}.pmaddw.d.512" if LANES == 16 else f"{_X86}.pmadd.wd"
_SHUFFLE = f"{_X86}.pshuf.b.512" if LANES == 16 else f"{_X86}.pshuf.b"


def fitted(values: range) -> range:
    """These weights, all moved by the same amount into a range that `emit_dot` can take."""
    # maddubs adds two products in 16 bits, which unsigned weights over 127 would overflow.
    if BYTE_PRODUCTS == "vnni" or (BYTE_PRODUCTS == "maddubs" and len(values) <= 128):
        return range(len(values))
    return values if values[-1] < 128 else range(-128, 128)


def emit_dot(builder: Any, weights: Sequence[Any], inputs: Sequence[Any], values: range) -> Any:
    """For each lane, the int32 sum of the products of its bytes, over all these vectors. Inputs are
    signed, and weights are among the `fitted` values.
    """
    pairs = list(zip(weights, inputs, strict=True))
    if BYTE_PRODUCTS == "maddubs":
        return _dot_by_pairs(builder, pairs, values)
    total = WORDS(None)
    for weight, x in pairs:
        if BYTE_PRODUCTS == "vnni":
            total = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, weight, x)
        elif BYTE_PRODUCTS == "sdot":
            total = _by_halves(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total, weight, x)
        else:
            total = builder.add(total, _dot_by_shifts(builder, weight, x))
    return total


def _dot_by_pairs(builder: Any, pairs: list[tuple[Any, Any]], values: range) -> Any:
    if values[0] < 0:  # The weight's sign moves to the input.
        pairs = [(_signed_like(builder, w, w), _signed_like(builder, x, w)) for w, x in pairs]
    products = [call(builder, _MULTIPLY_BYTES, _PAIRS, weight, x) for weight, x in pairs]
    # Sums stay in 16 bits for as long as they cannot overflow.
    run = 2**15 // (2 * max(-values[0], values[-1]) * LARGEST_INPUT)
    sums = [reduce(builder.add, products[at : at + run]) for at in range(0, len(products), run)]
    return reduce(builder.add, [call(builder, _MULTIPLY_PAIRS, WORDS, s, _PAIRS(1)) for s in sums])


def _signed_like(builder: Any, value: Any, signs: Any) -> Any:
    if LANES == 8:
        return call(builder, "llvm.x86.avx2.psign.b", BYTES, value, signs)
    is_negative = builder.icmp_signed("<", signs, BYTES(None))
    return builder.select(is_negative, builder.neg(value), value)


def _dot_by_shifts(builder: Any, weight: Any, x: Any) -> Any:
    def byte(vector: Any, index: int) -> Any:
        at_top = builder.shl(builder.bitcast(vector, WORDS), WORDS(24 - 8 * index))
        return builder.ashr(at_top, WORDS(24))

    return reduce(builder.add, [builder.mul(byte(weight, n), byte(x, n)) for n in range(4)])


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
