"""The product with a packed matrix, compiled for each layout.

A strip of weights is unpacked into registers once, and every row passes by it. So one loop serves
any number of rows, and a row's result does not depend on its batch.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import product
from typing import Any, NamedTuple

from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from runtime.cpu.bytewise import BYTES, I8, emit_dot
from runtime.cpu.machine import I32, I64, OPTIONS, emit_prefetch
from runtime.cpu.strips import STEPS, Strip, record_bytes
from runtime.cpu.target import LANES, PAIRED_OPERANDS, TASK_COLUMNS
from runtime.cpu.tiles import CACHE_LINE, dot_pairs
from runtime.cpu.vectors import FLOATS, WORDS, emit_load, emit_multiply_add, emit_splat
from runtime.weights.packed import STRIP, Layout
from runtime.weights.planes import WORD_BYTES

# A strip of a row's inputs is STRIP bytes and then four words. An input is its byte, times the
# strip's multiplier, times the row's scale. Each group's sum is of its bytes times the multiplier.
MULTIPLIER, ROW_SCALE, GROUP_SUMS = (STRIP + 4 * index for index in range(3))
INPUT_BYTES = STRIP + 16
VECTORS = 2 if LANES == 16 else 1  # of columns at a time; their weights take half of the registers
PREFETCH_BYTES = 4096

RowProduct = Callable[[Any, list[Any]], list[Any]]  # adds to a row's sums, given its inputs


class Product(NamedTuple):
    """The arguments of the compiled function. It adds to float32 sums, [rows, TASK_COLUMNS]."""

    weights: Any  # a task's first record
    strips: Any
    inputs: Any
    row_stride: Any  # in bytes
    strip_stride: Any
    rows: Any
    sums: Any


class Unpacking(NamedTuple):
    """The arguments of the function that writes a strip as float32, [STRIP, LANES]."""

    weights: Any
    strip: Any
    column: Any
    out: Any


@cache
def compiled(layout: Layout, emit: Callable[..., None], arguments: Any) -> Any:
    """A C function of int64 `arguments`. It compiles too quickly to be worth a place on disk."""
    given = types.UniTuple(types.int64, len(arguments._fields))

    @intrinsic
    def body(_: Any, values: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, packed: Any) -> None:
            emit(builder, layout, arguments(*cgutils.unpack_tuple(builder, packed[0])))

        return types.void(given), generate

    return cfunc(types.void(given), **OPTIONS)(lambda values: body(values))


def product_address(layout: Layout) -> int:
    return int(compiled(layout, emit_product, Product).address)


def unpacking_address(layout: Layout) -> int:
    return int(compiled(layout, _emit_unpacking, Unpacking).address)


def emit_product(builder: Any, layout: Layout, given: Product) -> None:
    weights, inputs, sums = (
        builder.inttoptr(address, I8.as_pointer())
        for address in (given.weights, given.inputs, given.sums)
    )
    passes = TASK_COLUMNS // (VECTORS * LANES)
    pass_bytes = record_bytes(layout) // (layout.period // STRIP * passes)

    def advance(start: Any, index: Any, stride: Any) -> Any:
        return builder.gep(start, [builder.mul(index, stride)])

    with (
        cgutils.for_range(builder, given.strips) as strips,
        cgutils.for_range(builder, I64(passes)) as parts,
    ):
        number = builder.add(builder.mul(strips.index, I64(passes)), parts.index)
        current = advance(weights, number, I64(pass_bytes))
        for line in range(0, pass_bytes, CACHE_LINE):
            emit_prefetch(builder, builder.gep(current, [I64(PREFETCH_BYTES + line)]))
        first = builder.mul(parts.index, I64(VECTORS * LANES))
        columns = [builder.add(first, I64(vector * LANES)) for vector in range(VECTORS)]
        own = [Strip(builder, layout, weights, strips.index, column) for column in columns]
        own_inputs = advance(inputs, strips.index, given.strip_stride)
        for load_weights in _loaders(builder, layout, own):
            add_row = load_weights()
            with cgutils.for_range(builder, given.rows) as rows:
                row = advance(sums, rows.index, I64(4 * TASK_COLUMNS))
                places = [advance(row, column, I64(4)) for column in columns]
                totals = [emit_load(builder, place, FLOATS) for place in places]
                totals = add_row(advance(own_inputs, rows.index, given.row_stride), totals)
                for place, total in zip(places, totals, strict=True):
                    builder.store(total, builder.bitcast(place, FLOATS.as_pointer()), align=4)


def _loaders(builder: Any, layout: Layout, strips: list[Strip]) -> list[Callable[[], RowProduct]]:
    """Each fills the registers with weights once. As floats, a strip takes several fillings."""
    if not layout.is_fp8:
        return [partial(_load_bytes, builder, min(layout.group, STRIP), strips)]
    size = STEPS * (2 if PAIRED_OPERANDS else 1)
    return [partial(_load_floats, builder, strips, at) for at in range(0, STRIP, size)]


def _broadcast(builder: Any, inputs: Any, offset: int, vector: Any) -> Any:
    word = emit_load(builder, builder.gep(inputs, [I64(offset)]), I32)
    return builder.bitcast(emit_splat(builder, word), vector)


def _load_bytes(builder: Any, group: int, strips: list[Strip]) -> RowProduct:
    starts = range(0, STRIP, group)
    weights = [[strip.step(step) for step in range(STEPS)] for strip in strips]
    scales = [[strip.scale(at) for at in starts] for strip in strips]
    offsets = [[_offset(builder, strip, at) for at in starts] for strip in strips]

    def add_row(inputs: Any, totals: list[Any]) -> list[Any]:
        xs = [_broadcast(builder, inputs, at, BYTES) for at in range(0, STRIP, WORD_BYTES)]
        multiplier, totals = _broadcast(builder, inputs, MULTIPLIER, WORDS), list(totals)
        for (index, at), (vector, strip) in product(enumerate(starts), enumerate(strips)):
            if offset := offsets[vector][index]:
                group_sum = _broadcast(builder, inputs, GROUP_SUMS + 4 * index, FLOATS)
                totals[vector] = _accumulate(builder, totals[vector], offset, group_sum)
            steps = slice(at // WORD_BYTES, (at + group) // WORD_BYTES)
            dot = emit_dot(builder, weights[vector][steps], xs[steps], strip.values, multiplier)
            totals[vector] = _accumulate(builder, totals[vector], dot, scales[vector][index])
        return totals

    return add_row


def _offset(builder: Any, strip: Strip, at: int) -> Any:
    """What each weight of a group has added to its scaled byte, or None."""
    zero, minimum = strip.zero(at), strip.minimum(at)
    taken = _accumulate(builder, minimum, zero, strip.scale(at)) if zero else minimum
    return taken and builder.fneg(taken)


def _load_floats(builder: Any, strips: list[Strip], first: int) -> RowProduct:
    """For FP8, which has no byte products. Its inputs are of the operand type."""

    def step(strip: Strip, index: int) -> Any:
        if not PAIRED_OPERANDS:
            return strip.float(first + index)
        # An FP8 value is exact in bfloat16, so the lower half of its float32 is zero.
        low, high = (builder.bitcast(strip.float(first + 2 * index + n), WORDS) for n in range(2))
        return builder.or_(builder.lshr(low, WORDS(16)), high)

    weights = [[step(strip, index) for index in range(STEPS)] for strip in strips]
    scales = [strip.scale(first) for strip in strips]
    start, kind = (2 * first, WORDS) if PAIRED_OPERANDS else (4 * first, FLOATS)

    def add_product(total: Any, pair: tuple[Any, Any]) -> Any:
        if PAIRED_OPERANDS:
            return dot_pairs(builder, total or FLOATS(None), *pair)
        return _accumulate(builder, total, *pair)

    def add_row(inputs: Any, totals: list[Any]) -> list[Any]:
        xs = [_broadcast(builder, inputs, start + 4 * index, kind) for index in range(STEPS)]
        dots = [reduce(add_product, zip(own, xs, strict=True), None) for own in weights]
        return [_accumulate(builder, *terms) for terms in zip(totals, dots, scales, strict=True)]

    return add_row


def _accumulate(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return emit_multiply_add(builder, a, b, total) if total else builder.fmul(a, b)


def _emit_unpacking(builder: Any, layout: Layout, given: Unpacking) -> None:
    """The arithmetic is that of `Packed.unpack`, so the bits are too."""
    task = builder.inttoptr(given.weights, I8.as_pointer())
    strip = Strip(builder, layout, task, given.strip, given.column)
    out = builder.inttoptr(given.out, FLOATS.as_pointer())
    widen = builder.sext if strip.values[0] < 0 else builder.zext
    for at in range(STRIP):
        if layout.is_fp8:
            value = strip.float(at)
        else:
            step, byte = divmod(at, WORD_BYTES)
            codes, lanes = strip.step(step), WORDS(list(range(byte, BYTES.count, WORD_BYTES)))
            value = builder.sitofp(
                widen(builder.shuffle_vector(codes, codes, lanes), WORDS), FLOATS
            )
        if zero := strip.zero(at):
            value = builder.fsub(value, zero)
        value = builder.fmul(value, strip.scale(at))
        if minimum := strip.minimum(at):
            value = builder.fsub(value, minimum)
        builder.store(value, builder.gep(out, [I64(at)]), align=4)
