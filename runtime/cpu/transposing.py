"""Transposes panels (see `tiles`), so that one stored matrix can serve two products."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from runtime.cpu.machine import I32, I64, Kind, Pointer, kernel
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import lane_steps, panel_offset
from runtime.cpu.vectors import emit_load


def _emit_shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def _emit_pair_transposes(builder: Any, line: Any) -> Any:
    """Where a lane has two steps, two neighbouring lanes are a 2 by 2 square."""
    order = [first + at for first in range(0, line.type.count, 4) for at in (0, 2, 1, 3)]
    return _emit_shuffle(builder, line, line, order)


def _emit_exchange(builder: Any, upper: Any, lower: Any, size: int) -> list[Any]:
    """Exchanges the upper line's odd runs of `size` elements with the lower line's even ones."""
    count = upper.type.count
    evens = [count + at - size if at & size else at for at in range(count)]
    odds = [at + size for at in evens]
    return [_emit_shuffle(builder, upper, lower, order) for order in (evens, odds)]


@intrinsic
def _transpose_square(_: Any, source: Any, target: Any) -> Any:
    """LANES steps of LANES columns. Each round doubles the size of the transposed squares."""
    steps = lane_steps(source.dtype)
    kind = ir.VectorType(ir.IntType(source.dtype.bitwidth), LANES * steps)

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        sources, targets = (
            [builder.gep(start, [I64(step * PANEL)]) for step in range(0, LANES, steps)]
            for start in arguments
        )
        lines = [emit_load(builder, place, kind) for place in sources]
        if steps == 2:
            lines = [_emit_pair_transposes(builder, line) for line in lines]
        for bit in range(len(lines).bit_length() - 1):
            for upper in range(len(lines)):
                if (lower := upper | 1 << bit) != upper:
                    pair = lines[upper], lines[lower]
                    lines[upper], lines[lower] = _emit_exchange(builder, *pair, steps**2 << bit)
        for line, place in zip(lines, targets, strict=True):
            builder.store(line, builder.bitcast(place, kind.as_pointer()), align=1)

    return types.void(source, target), emit


@kernel
def _offset(step: int, column: int, depth: int, kind: Kind) -> int:
    return int(column // PANEL * PANEL * depth + panel_offset(step, column % PANEL, kind))


@kernel
def transpose(source: Pointer, depth: int, columns: int, target: Pointer) -> None:
    """Both sizes are multiples of PANEL."""
    for column in range(0, columns, LANES):
        for step in range(0, depth, LANES):
            _transpose_square(
                source + _offset(step, column, depth, source[0]),
                target + _offset(column, step, columns, source[0]),
            )
