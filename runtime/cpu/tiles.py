"""The one matrix product that linears and attention share.

The right side is cut into panels of PANEL columns. A float32 panel is [depth, PANEL]; a bfloat16
one is [depth / 2, PANEL, 2], so that one lane holds two steps of one column. An int8 panel lies as
one of the left side's kind would, and is converted to that as it is read. Each sum is added up in
depth order whatever the tile's shape, so a row's result does not depend on its batch.
"""

from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from runtime.cpu.machine import I8, I32, I64, Kind, Pointer, call, emit_prefetch, kernel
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


def _steps(*kinds: Any) -> int:
    return 2 if types.uint16 in kinds else 1


@intrinsic
def steps_per_lane(_: Any, left: Any, right: Any) -> Any:
    return types.int64(left, right), lambda *_: I64(_steps(left, right))


@kernel
def panel_offset(step: int, column: int, left: Kind, right: Kind) -> int:
    """Where an element lies within its panel, for a product of these kinds."""
    steps = steps_per_lane(left, right)
    return (step // steps * PANEL + column) * steps + step % steps


@kernel
def quarters(start: Pointer, size: int) -> Streams:
    part = size // STREAMS
    return start, start + part, start + 2 * part, start + 3 * part


def _turn_steps(right: Any) -> int:
    """The steps of depth that one turn of the tile's loop takes."""
    return 1 if right == types.float32 else 2


@intrinsic
def _steps_per_turn(_: Any, right: Any) -> Any:
    return types.int64(right), lambda *_: I64(_turn_steps(right))


def _emit_columns(builder: Any, address: Any, kinds: tuple[Any, Any], half: int) -> Any:
    """One vector of the right side, in the left side's kind."""
    if kinds[1] != types.int8:
        stored = emit_load(builder, address, WORDS)
        return stored if kinds[0] == kinds[1] else _widen(builder, stored, half)
    count = LANES * _steps(*kinds)
    codes = emit_load(builder, builder.gep(address, [I64(half * PANEL)]), ir.VectorType(I8, count))
    exact = builder.sitofp(codes, ir.VectorType(ir.FloatType(), count))
    if kinds[0] == types.float32:
        return exact
    # A code has so few bits that the upper half of its float32 is the same number in bfloat16.
    words = ir.VectorType(I32, count)
    upper = builder.lshr(builder.bitcast(exact, words), words(16))
    return builder.bitcast(builder.trunc(upper, ir.VectorType(ir.IntType(16), count)), WORDS)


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
    """One turn of the loop. A float32 left side takes a turn's two steps one after the other."""
    add = dot_pairs if kinds[0] == types.uint16 else add_product
    for half in range(_turn_steps(kinds[1]) // _steps(kinds[0])):
        columns = [_emit_columns(builder, right, kinds, half) for right in rights]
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
    streams, (fetched, pace) = arguments[3], cgutils.unpack_tuple(builder, arguments[4], 2)
    depth, accumulate = arguments[5:7]
    steps, line_elements = _turn_steps(kinds[1]), 8 * CACHE_LINE // kinds[1].bitwidth

    def element(grid: Any, index: Any, offset: Any) -> Any:
        return builder.gep(grid[0], [builder.add(builder.mul(grid[1], index), offset)])

    vectors = range(2 * panels)
    sums = [
        [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in vectors] for _ in range(rows)
    ]
    cells = [
        (element(out, I64(r), I64(v * LANES)), sums[r][v]) for r in range(rows) for v in vectors
    ]
    with builder.if_then(accumulate):
        for place, total in cells:
            builder.store(emit_load(builder, place, FLOATS), total)
    with cgutils.for_range(builder, builder.udiv(depth, I64(steps))) as loop:
        step = builder.mul(loop.index, I64(steps))
        line = builder.mul(step, I64(PANEL))
        rights = [
            element(right, I64(v // 2), builder.add(line, I64(v % 2 * LANES * _steps(*kinds))))
            for v in vectors
        ]
        turn = builder.add(fetched, loop.index)
        stream = builder.load(builder.gep(streams, [I32(0), builder.urem(turn, I64(STREAMS))]))
        for start in range(0, panels * PANEL * steps, line_elements):
            ahead = element((stream, pace), builder.udiv(turn, I64(STREAMS)), I64(start))
            emit_prefetch(builder, ahead)
        firsts = range(0, rows, ROWS_PER_POINTER)
        bases = [_opaque(builder, element(left, I64(row), step)) for row in firsts]
        lefts = [
            element((base, left[1]), I64(row), I64(0))
            for base in bases
            for row in range(ROWS_PER_POINTER)
        ]
        _emit_step(builder, kinds, lefts[:rows], rights, sums)
    for place, total in cells:
        builder.store(builder.load(total), builder.bitcast(place, FLOATS.as_pointer()), align=4)


@intrinsic
def _tile(
    _: Any,
    left: Any,
    right: Any,
    out: Any,
    streams: Any,
    progress: Any,  # how many turns have fetched from the streams, and how much each one fetches
    depth: Any,
    accumulate: Any,
    shape: Any,
) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> None:
        # The streams are kept in memory, since the tallest tile has no registers to spare.
        arguments = [*given[:3], cgutils.alloca_once_value(builder, given[3]), *given[4:]]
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
    steps = _steps_per_turn(right.start[0])
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    # Each tile fetches its share of what follows, so memory is busy for as long as we compute.
    pace = (PANEL * steps + tiles - 1) // tiles
    row = turns = 0
    for tile in range(tiles):
        height = (rows - row) // (tiles - tile)
        lefts = Grid(left.start + row * left.stride, left.stride)
        panel = 0
        while panel < panels:
            wide = height <= WIDE_ROWS and panel + 1 < panels
            rights = Grid(right.start + panel * right.stride, right.stride)
            outs = Grid(out.start + (row * out.stride + panel * PANEL), out.stride)
            progress = (turns // 2, 2 * pace) if wide else (turns, pace)
            shape = height - 1 + wide * TILE_ROWS
            _tile(lefts, rights, outs, following, progress, depth, accumulate, shape)
            turns += (1 + wide) * (depth // steps)
            panel += 1 + wide
        row += height
