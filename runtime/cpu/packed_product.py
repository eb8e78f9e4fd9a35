"""The product with a packed matrix, compiled for each layout.

A strip of weights is unpacked into registers once, and every row passes by it. So one loop serves
any number of rows, and a row's result does not depend on its batch.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from runtime.cpu.bytewise import BYTES, I8, emit_dots
from runtime.cpu.compiling import VERSION, compile_cached, digest
from runtime.cpu.machine import I32, I64, OPTIONS, emit_prefetch
from runtime.cpu.strips import BAND, BANDS, STEPS, Strip, record_bytes
from runtime.cpu.target import LANES, PAIRED_OPERANDS, TASK_COLUMNS
from runtime.cpu.tiles import CACHE_LINE, add_product, dot_pairs
from runtime.cpu.vectors import FLOATS, WORDS, emit_load, emit_multiply_add, emit_splat
from runtime.weights.packed import STRIP, Layout
from runtime.weights.planes import WORD_BYTES

# A strip of a row's inputs is STRIP bytes and then four words. An input is its byte, times the
# strip's multiplier, times the row's scale. Each group's sum is of its bytes times the multiplier.
MULTIPLIER, ROW_SCALE, GROUP_SUMS = (STRIP + 4 * index for index in range(3))
INPUT_BYTES = STRIP + 16
PREFETCH_BYTES = 4096 // BANDS

HEIGHT = 3  # rows at a time

# Adds one vector of columns' products to some rows' sums, given where those rows' inputs are.
Multiply = Callable[[list[Any], list[Any]], list[Any]]


class Product(NamedTuple):
    """The arguments of the compiled function. It adds to float32 sums, [rows, TASK_COLUMNS]."""

    weights: Any  # a task's first record
    band_stride: Any  # in bytes, as the others are
    strips: Any
    inputs: Any
    row_stride: Any
    strip_stride: Any
    rows: Any
    sums: Any


class Unpacking(NamedTuple):
    """The arguments of the function that writes a strip as float32, [STRIP, LANES]."""

    weights: Any  # a band's first record
    strip: Any
    column: Any
    out: Any


# Numba's cache is keyed by a function's closure, which can hold a name but not an emitter.
_EMITTERS: dict[str, Callable[[Any, list[Any]], None]] = {}


@intrinsic(prefer_literal=True)
def _emitted(_: Any, name: Any, values: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> None:
        _EMITTERS[name.literal_value](builder, cgutils.unpack_tuple(builder, given[1]))

    return types.void(name, values), emit


@cache
def compiled(layout: Layout, emit: Callable[..., None], arguments: Any) -> Any:
    """A C function of int64 `arguments`."""
    name, version = f"{emit.__name__}.{digest(repr(layout).encode())}", VERSION
    _EMITTERS[name] = lambda builder, values: emit(builder, layout, arguments(*values))

    def run(values: tuple[int, ...]) -> None:
        _ = version
        _emitted(name, values)

    signature = types.void(types.UniTuple(types.int64, len(arguments._fields)))
    return compile_cached(cfunc, run, signature, name, **OPTIONS)


def product_address(layout: Layout) -> int:
    return int(compiled(layout, emit_product, Product).address)


def unpacking_address(layout: Layout) -> int:
    return int(compiled(layout, _emit_unpacking, Unpacking).address)


def emit_product(builder: Any, layout: Layout, given: Product) -> None:
    if not layout.is_fp8:
        given = given._replace(row_stride=I64(INPUT_BYTES))
    # Each remainder of rows has a copy of the loops, since few rows cannot pay for a branch.
    for rest in range(HEIGHT):
        with builder.if_then(
            builder.icmp_unsigned("==", builder.urem(given.rows, I64(HEIGHT)), I64(rest))
        ):
            _emit_strips(builder, layout, given, rest)


def _emit_strips(builder: Any, layout: Layout, given: Product, rest: int) -> None:
    weights = builder.inttoptr(given.weights, I8.as_pointer())
    strip_bytes = record_bytes(layout) // (layout.period // STRIP)
    with (
        cgutils.for_range(builder, given.strips) as strip,
        cgutils.for_range(builder, I64(BANDS)) as band,
    ):
        records = builder.gep(weights, [builder.mul(band.index, given.band_stride)])
        current = builder.gep(records, [builder.mul(strip.index, I64(strip_bytes))])
        for line in range(0, strip_bytes, CACHE_LINE):
            emit_prefetch(builder, builder.gep(current, [I64(PREFETCH_BYTES + line)]))
        firsts = [I64(first) for first in range(0, BAND, LANES)]
        strips = [Strip(builder, layout, records, strip.index, first) for first in firsts]
        columns = [_advanced(builder, first, band.index, I64(BAND)) for first in firsts]
        inputs = _advanced(builder, given.inputs, strip.index, given.strip_stride)
        for load in _loaders(layout):
            products = [load(builder, each) for each in strips]
            emit_rows = partial(
                _emit_rows, builder, given._replace(inputs=inputs), columns, products
            )
            emit_rows(I64(0), rest)
            with cgutils.for_range_slice(builder, I64(rest), given.rows, I64(HEIGHT)) as (first, _):
                emit_rows(first, HEIGHT)


def _emit_rows(
    builder: Any,
    given: Product,
    columns: list[Any],
    products: list[Multiply],
    first: Any,
    count: int,
) -> None:
    def at(address: Any, index: Any, stride: Any) -> Any:
        start = builder.inttoptr(address, I8.as_pointer())
        return builder.gep(start, [builder.mul(index, stride)])

    rows = [builder.add(first, I64(row)) for row in range(count)]
    inputs = [at(given.inputs, row, given.row_stride) for row in rows]
    results: list[tuple[Any, Any]] = []
    for column, multiply in zip(columns, products, strict=True):
        cells = [_advanced(builder, column, row, I64(TASK_COLUMNS)) for row in rows]
        places = [at(given.sums, cell, I64(4)) for cell in cells]
        totals = multiply(inputs, [emit_load(builder, place, FLOATS) for place in places])
        results += zip(places, totals, strict=True)
    for place, total in results:  # Storing sooner would force the inputs to be read again.
        builder.store(total, builder.bitcast(place, FLOATS.as_pointer()), align=4)


def _advanced(builder: Any, start: Any, index: Any, stride: Any) -> Any:
    return builder.add(start, builder.mul(index, stride))


def _loaders(layout: Layout) -> list[Callable[[Any, Strip], Multiply]]:
    """Each fills the registers with weights once. As floats, a strip takes several fillings."""
    if not layout.is_fp8:
        return [partial(_load_bytes, group=min(layout.group, STRIP))]
    size = STEPS * (2 if PAIRED_OPERANDS else 1)
    return [partial(_load_floats, first=first) for first in range(0, STRIP, size)]


def _broadcast(builder: Any, inputs: Any, offset: int, vector: Any) -> Any:
    word = emit_load(builder, builder.gep(inputs, [I64(offset)]), I32)
    return builder.bitcast(emit_splat(builder, word), vector)


def _load_bytes(builder: Any, strip: Strip, group: int) -> Multiply:
    groups = [range(start, start + group, WORD_BYTES) for start in range(0, STRIP, group)]
    weights = [[strip.step(at // WORD_BYTES) for at in own] for own in groups]
    scales = [strip.scale(own.start) for own in groups]
    offsets = [_offset(builder, strip, own.start) for own in groups]

    def multiply(rows: list[Any], totals: list[Any]) -> list[Any]:
        multipliers = [_broadcast(builder, row, MULTIPLIER, WORDS) for row in rows]
        for index, own in enumerate(groups):
            inputs = [[_broadcast(builder, row, at, BYTES) for at in own] for row in rows]
            dots = emit_dots(builder, weights[index], inputs, strip.values, multipliers)
            if offset := offsets[index]:
                sums = [_broadcast(builder, row, GROUP_SUMS + 4 * index, FLOATS) for row in rows]
                totals = _add_scaled(builder, totals, sums, offset)
            totals = _add_scaled(builder, totals, dots, scales[index])
        return totals

    return multiply


def _offset(builder: Any, strip: Strip, at: int) -> Any:
    """What each weight of a group has added to its scaled byte, or None."""
    zero, minimum = strip.zero(at), strip.minimum(at)
    if not zero:
        return minimum and builder.fneg(minimum)
    return builder.fneg(emit_multiply_add(builder, zero, strip.scale(at), minimum or FLOATS(-0.0)))


def _load_floats(builder: Any, strip: Strip, first: int) -> Multiply:
    """For FP8, which has no byte products. Its inputs are of the operand type."""

    def lane(step: int) -> Any:
        if not PAIRED_OPERANDS:
            return strip.float(first + step)
        # An FP8 value is exact in bfloat16, so the lower half of its float32 is zero.
        low, high = (builder.bitcast(strip.float(first + 2 * step + n), WORDS) for n in range(2))
        return builder.or_(builder.lshr(low, WORDS(16)), high)

    weights, scale = [lane(step) for step in range(STEPS)], strip.scale(first)
    start, add = (2 * first, dot_pairs) if PAIRED_OPERANDS else (4 * first, add_product)

    def multiply(rows: list[Any], totals: list[Any]) -> list[Any]:
        dots = [FLOATS(-0.0)] * len(rows)
        for step, weight in enumerate(weights):
            inputs = [_broadcast(builder, row, start + 4 * step, WORDS) for row in rows]
            dots = [add(builder, dot, weight, x) for dot, x in zip(dots, inputs, strict=True)]
        return _add_scaled(builder, totals, dots, scale)

    return multiply


def _add_scaled(builder: Any, totals: list[Any], terms: list[Any], factor: Any) -> list[Any]:
    pairs = zip(totals, terms, strict=True)
    return [emit_multiply_add(builder, term, factor, total) for total, term in pairs]


def _emit_unpacking(builder: Any, layout: Layout, given: Unpacking) -> None:
    """The arithmetic is that of `Packed.unpack`, so the bits are too."""
    band = builder.inttoptr(given.weights, I8.as_pointer())
    strip = Strip(builder, layout, band, given.strip, given.column)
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
