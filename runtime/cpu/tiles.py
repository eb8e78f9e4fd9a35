"""The one matrix product that linears and attention share.

The right side is cut into panels of PANEL columns. A float32 panel is [depth, PANEL]; a bfloat16
or int8 one is [depth / 2, PANEL, 2], so that one lane holds two steps of one column. Each sum is
added up in depth order whatever the tile's shape, so a row's result does not depend on its batch.
An int8 right side takes an int16 left side, and their sums must fit in 32 bits.
"""

from itertools import product
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from runtime.cpu.bytewise import dot_code_pairs, emit_code_pairs
from runtime.cpu.machine import I32, I64, Kind, Pointer, call, emit_prefetch, kernel
from runtime.cpu.target import LANES, NATIVE_PAIRS, PANEL, TILE_ROWS
from runtime.cpu.vectors import FLOATS, WORDS, emit_load, emit_multiply_add, emit_splat

# (rows, panels). With few rows, two panels at once give enough independent sums to hide latency.
WIDE_ROWS = TILE_ROWS // 2 - 1
SHAPES = [(rows, 1) for rows in range(1, TILE_ROWS + 1)]
SHAPES += [(rows, 2) for rows in range(1, WIDE_ROWS + 1)]
CACHE_LINE = 64
# With a pointer for each row, LLVM runs out of registers, and some heights ran at a third of the
# speed. One address can add a stride or twice a stride for free.
ROWS_PER_POINTER = 3
# A core has too few requests in flight to keep memory busy. Its hardware prefetcher adds more for
# each ascending stream that it sees, so what is needed next is fetched from four places in turn.
STREAMS = 4
Streams: TypeAlias = tuple[Pointer, Pointer, Pointer, Pointer]


class Grid(NamedTuple):
    """Rows, or panels, that lie `stride` elements apart."""

    start: Pointer
    stride: int


class _BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_BFloatType(), 2 * LANES)


def lane_steps(kind: Any) -> int:
    return 1 if kind == types.float32 else 2


@intrinsic
def steps_per_lane(_: Any, kind: Any) -> Any:
    return types.int64(kind), lambda *_: I64(lane_steps(kind))


@kernel
def panel_offset(step: int, column: int, kind: Kind) -> int:
    """Where an element lies within its panel."""
    steps = steps_per_lane(kind)
    return (step // steps * PANEL + column) * steps + step % steps


@kernel
def quarters(start: Pointer, size: int) -> Streams:
    part = size // STREAMS
    return start, start + part, start + 2 * part, start + 3 * part


def _widen(builder: Any, pairs: Any, half: int) -> Any:
    bits = builder.and_(pairs, WORDS(-0x10000)) if half else builder.shl(pairs, WORDS(16))
    return builder.bitcast(bits, FLOATS)


def add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return emit_multiply_add(builder, builder.bitcast(a, FLOATS), builder.bitcast(b, FLOATS), total)


def dot_pairs(builder: Any, total: Any, a: Any, b: Any) -> Any:
    if NATIVE_PAIRS:
        halves = (builder.bitcast(side, _HALVES) for side in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *halves)
    for half in (1, 0):
        total = emit_multiply_add(
            builder, _widen(builder, a, half), _widen(builder, b, half), total
        )
    return total


def _opaque(builder: Any, value: Any) -> Any:
    """The same value, which LLVM can no longer relate to any other. It emits no instruction."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


def _emit_step(
    builder: Any, kinds: tuple[Any, Any], lefts: list[Any], rights: list[Any], sums: list[list[Any]]
) -> None:
    """One lane's worth of depth: one step of float32 weights, or two of any others."""
    widened = kinds == (types.float32, types.uint16)
    add = {types.float32: add_product, types.uint16: dot_pairs, types.int16: dot_code_pairs}[
        kinds[0]
    ]
    for half in range(1 + widened):
        if kinds[1] == types.int8:
            columns = [emit_code_pairs(builder, right) for right in rights]
        else:
            columns = [emit_load(builder, right, WORDS) for right in rights]
        if widened:
            columns = [_widen(builder, column, half) for column in columns]
        for left, row in zip(lefts, sums, strict=True):
            factor = emit_splat(builder, emit_load(builder, builder.gep(left, [I64(half)]), I32))
            for column, total in zip(columns, row, strict=True):
                builder.store(add(builder, builder.load(total), column, factor), total)
        # Loading the weights again for the second half is cheaper than spilling sums to keep them.
        builder.fence("acq_rel", "singlethread")


def _emit_tile(
    builder: Any, rows: int, panels: int, kinds: tuple[Any, Any], arguments: Any
) -> None:
    left, right, out = (cgutils.unpack_tuple(builder, grid, 2) for grid in arguments[:3])
    streams, (fetched, pace) = (cgutils.unpack_tuple(builder, each) for each in arguments[3:5])
    depth, accumulate = arguments[5:7]
    steps, line_elements = lane_steps(kinds[1]), 8 * CACHE_LINE // kinds[1].bitwidth

    def element(grid: Any, index: Any, offset: Any) -> Any:
        return builder.gep(grid[0], [builder.add(builder.mul(grid[1], index), offset)])

    def emit_turn(step: Any) -> None:
        line, spacing = builder.mul(step, I64(PANEL)), LANES * steps
        rights = [
            element(right, I64(v // 2), builder.add(line, I64(v % 2 * spacing))) for v in vectors
        ]
        lefts = [element(left, I64(row), step) for row in range(rows)]
        if rows > 2 * ROWS_PER_POINTER:
            bases = [(_opaque(builder, base), left[1]) for base in lefts[::ROWS_PER_POINTER]]
            offsets = product(bases, range(ROWS_PER_POINTER))
            lefts = [element(base, I64(row), I64(0)) for base, row in offsets][:rows]
        _emit_step(builder, kinds, lefts, rights, sums)

    vectors = range(2 * panels)
    is_integer = kinds[1] == types.int8
    zeros = WORDS(None) if is_integer else FLOATS(None)
    sums = [[cgutils.alloca_once_value(builder, zeros) for _ in vectors] for _ in range(rows)]
    cells = [
        (element(out, I64(r), I64(v * LANES)), sums[r][v]) for r in range(rows) for v in vectors
    ]
    if not is_integer:
        with builder.if_then(accumulate):
            for place, total in cells:
                builder.store(emit_load(builder, place, FLOATS), total)
    # A round fetches from every stream, and then takes as many turns as there are streams.
    stride = I64(STREAMS * steps)
    with cgutils.for_range_slice(builder, I64(0), depth, stride) as (first, rounds):
        offset = builder.add(fetched, builder.mul(rounds, pace))
        for stream, start in product(streams, range(0, panels * PANEL * steps, line_elements)):
            emit_prefetch(builder, builder.gep(stream, [builder.add(offset, I64(start))]))
        end = call(builder, "llvm.smin.i64", I64, builder.add(first, stride), depth)
        with cgutils.for_range_slice(builder, first, end, I64(steps)) as (step, _):
            emit_turn(step)
    for place, total in cells:
        result = builder.load(total)
        if is_integer:
            earlier = builder.select(accumulate, emit_load(builder, place, FLOATS), FLOATS(None))
            result = builder.fadd(earlier, builder.sitofp(result, FLOATS))
        builder.store(result, builder.bitcast(place, FLOATS.as_pointer()), align=4)


@intrinsic
def _tile(
    _: Any,
    left: Any,
    right: Any,
    out: Any,
    streams: Any,
    progress: Any,  # how much of each stream has been fetched, and how much more a round fetches
    depth: Any,
    accumulate: Any,
    shape: Any,
) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(arguments[-1], done)
        for index, (rows, panels) in enumerate(SHAPES):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(I64(index), builder.block)
            _emit_tile(builder, rows, panels, (left[0].dtype, right[0].dtype), arguments)
            builder.branch(done)
        builder.position_at_end(done)

    counts = types.int64, types.boolean, types.int64
    return types.void(left, right, out, streams, progress, *counts), emit


@kernel
def multiply(
    left: Grid,
    rows: int,
    right: Grid,
    panels: int,
    depth: int,
    out: Grid,
    accumulate: bool,
    following: Streams,
) -> None:
    """out[rows, panels * PANEL] = left[rows, depth] @ right, or += with `accumulate`.

    Meanwhile a quarter of the right side's size is fetched from each of `following`.
    """
    steps = steps_per_lane(right.start[0])
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    # Each tile fetches its share of what follows, so memory is busy for as long as we compute.
    # Attention makes many short products of one tile, so those are spared the divisions.
    pace = PANEL * steps if tiles == 1 else (PANEL * steps + tiles - 1) // tiles
    row = fetched = 0
    for tile in range(tiles):
        height = rows if tiles == 1 else (rows - row) // (tiles - tile)
        lefts = Grid(left.start + row * left.stride, left.stride)
        panel = 0
        while panel < panels:
            wide = height <= WIDE_ROWS and panel + 1 < panels
            rights = Grid(right.start + panel * right.stride, right.stride)
            outs = Grid(out.start + (row * out.stride + panel * PANEL), out.stride)
            progress = fetched, pace * (1 + wide)
            shape = height - 1 + wide * TILE_ROWS
            _tile(lefts, rights, outs, following, progress, depth, accumulate, shape)
            fetched += progress[1] * (depth // (steps * STREAMS))
            panel += 1 + wide
        row += height
