"""Linear layers. A task is a few panels of the weight, for every row, or for one expert's or one
head's.
"""

from typing import NamedTuple

from runtime.cpu.activations import activate
from runtime.cpu.instructions import Address, Context
from runtime.cpu.kernels.group import active_experts, expert_rows
from runtime.cpu.machine import FLOAT, Pointer, address_of, call_address, kernel, pointer
from runtime.cpu.packed_product import INPUT_BYTES, ROW_SCALE
from runtime.cpu.strips import BANDS
from runtime.cpu.target import LANES, PANEL, TASK_COLUMNS, TASK_PANELS
from runtime.cpu.tiles import WIDE_ROWS, Grid, multiply, quarters
from runtime.cpu.vectors import Vector, load, splat, store
from runtime.cpu.views import View, count_rows, floats, write
from runtime.geometry import Activation
from runtime.weights.packed import STRIP

FEW_ROWS = 144
PACKED_ROWS = 4096 // TASK_COLUMNS  # at a time, so that their sums stay in the first cache


class Arguments(NamedTuple):
    source: View
    target: View
    weight: Address
    bias: Address
    groups: Address  # of rows, by expert; without them, each copy of the rows is a head's
    product: Address  # the function that multiplies by this matrix, if it is packed
    quantized: bool  # whether the source comes from `quantize`
    depth: int
    column_bytes: int
    band_stride: int  # see `strips`
    column_tasks: int  # for each expert
    scale: float
    add: bool
    gated: bool  # Then each panel is one vector of gates, and the vector that they multiply.
    activation: Activation


@kernel
def count_tasks(op: Arguments, context: Context) -> int:
    if not count_rows(op.source, context):
        return 0
    return int(op.column_tasks * (active_experts(op.groups) if op.groups else op.source.fanout))


@kernel
def _locate(op: Arguments, context: Context, task: int) -> tuple[int, int, int]:
    """A task's first column among those of all the experts, its first row, and its rows."""
    group, part = divmod(task, op.column_tasks)
    if not op.groups:
        rows = count_rows(op.source, context) // op.source.fanout
        return task * TASK_COLUMNS, group * rows, rows
    expert, first, rows = expert_rows(op.groups, min(group, active_experts(op.groups) - 1))
    return (expert * op.column_tasks + part) * TASK_COLUMNS, first, rows


@kernel
def _multiply(
    op: Arguments, left: Pointer, weights: Pointer, ahead: int, rows: int, out: Grid, add: bool
) -> None:
    """The next task's weights start `ahead` columns after these."""
    size = PANEL * op.depth
    lefts, following = Grid(left, op.source.stride), weights + ahead * op.depth
    # Many rows are bound by arithmetic, and reuse each tile of the left side for all the panels.
    # So few that one panel's sums would wait for each other also take all the panels at once.
    together = TASK_PANELS if rows > FEW_ROWS or rows <= WIDE_ROWS else 1
    for panel in range(0, TASK_PANELS, together):
        right = Grid(weights + panel * size, size)
        wanted = following if panel + together == TASK_PANELS else right.start + size
        own = Grid(out.start + panel * PANEL, out.stride)
        multiply(
            lefts, rows, right, together, op.depth, own, add, quarters(wanted, together * size)
        )


@kernel
def _multiply_packed(
    op: Arguments, context: Context, column: int, first: int, rows: int, sums: Pointer
) -> None:
    size = 2 if op.source.narrow else 4
    row_stride, strip_stride = op.source.stride * size, STRIP * size
    if op.quantized:
        row_stride, strip_stride = INPUT_BYTES, INPUT_BYTES * count_rows(op.source, context)
    for at in range(0, rows * TASK_COLUMNS, LANES):
        store(sums + at, splat(0.0))
    weights, strips = op.weight + column // BANDS * op.column_bytes, (op.depth + STRIP - 1) // STRIP
    parts = (rows + PACKED_ROWS - 1) // PACKED_ROWS
    for part in range(parts):
        start, end = rows * part // parts, rows * (part + 1) // parts
        inputs, own = op.source.address + (first + start) * row_stride, sums + start * TASK_COLUMNS
        matrix = weights, op.band_stride, strips
        call_address(
            op.product, ((*matrix, inputs, row_stride, strip_stride, end - start, address_of(own)),)
        )


@kernel
def _finished(op: Arguments, sums: Pointer, row: int, column: int) -> Vector:
    total = load(sums)
    if op.quantized:
        total = total * splat(pointer(op.source.address + row * INPUT_BYTES + ROW_SCALE, FLOAT)[0])
    return total + load(pointer(op.bias, FLOAT) + column) if op.bias else total


@kernel
def run_task(op: Arguments, context: Context, task: int, scratch: Pointer) -> None:
    column, first, rows = _locate(op, context, task)
    own = task % op.column_tasks * TASK_COLUMNS
    if op.product:
        _multiply_packed(op, context, column, first, rows, scratch)
    else:
        # With nothing to do afterwards, the sums go straight to their place.
        direct = not op.bias and not op.gated and op.scale == 1
        out = Grid(scratch, TASK_COLUMNS)
        if direct:
            out = Grid(floats(op.target, first) + own, op.target.stride)
        source = pointer(op.source.address, context.operand) + first * op.source.stride
        weights = pointer(op.weight, context.stored) + column * op.depth
        ahead = _locate(op, context, task + 1)[0] - column
        _multiply(op, source, weights, ahead, rows, out, direct and op.add != 0)
        if direct:
            return
    for row in range(first, first + rows):
        sums = scratch + (row - first) * TASK_COLUMNS
        for at in range(0, TASK_COLUMNS, PANEL if op.gated else LANES):
            result, place = _finished(op, sums + at, row, column + at), own + at
            if op.gated:
                times = _finished(op, sums + (at + LANES), row, column + at + LANES)
                result, place = activate(op.activation, result, times), place // 2
            write(op.target, row, place, result * splat(op.scale), LANES, op.add)
