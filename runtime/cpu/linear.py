"""Linear layers. A task is a few panels of the weight, for every row."""

from runtime.cpu.instructions import Context, Instruction
from runtime.cpu.machine import BYTE, FLOAT, SHORT, Pointer, kernel, pointer
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import Grid, multiply
from runtime.cpu.vectors import from_integers, load, multiply_add, silu, splat, store

TASK_PANELS = 2
TASK_COLUMNS = TASK_PANELS * PANEL


@kernel
def count_tasks(op: Instruction) -> int:
    return int(op.width // TASK_COLUMNS)


@kernel
def _multiply(
    op: Instruction, left: Pointer, weights: Pointer, rows: int, out: Grid, add: bool
) -> None:
    following, right = weights + TASK_COLUMNS * op.depth, Grid(weights, PANEL * op.depth)
    multiply(Grid(left, op.source_stride), rows, right, TASK_PANELS, op.depth, out, add, following)


@kernel
def _product(
    op: Instruction, context: Context, rows: int, task: int, out: Grid, scratch: Pointer
) -> None:
    first, sums = task * TASK_COLUMNS, Grid(scratch, TASK_COLUMNS)
    if op.scales:
        weights = pointer(op.weight, BYTE) + first * op.depth
        _multiply(op, pointer(op.source, SHORT), weights, rows, sums, False)
    else:
        left, stored = pointer(op.source, context.operand), pointer(op.weight, context.stored)
        direct = op.bias == 0  # with nothing to add afterwards, the sums go straight to their place
        _multiply(
            op,
            left,
            stored + first * op.depth,
            rows,
            out if direct else sums,
            direct and op.accumulate != 0,
        )
        if direct:
            return
    for row in range(rows):
        for column in range(0, TASK_COLUMNS, LANES):
            place = out.start + (row * out.stride + column)
            total = load(scratch + (row * TASK_COLUMNS + column))
            bias = load(pointer(op.bias, FLOAT) + (first + column)) if op.bias else splat(0.0)
            if op.scales:
                scales = load(pointer(op.scales, FLOAT) + (first + column))
                scales = scales * splat(pointer(op.row_scales, FLOAT)[row])
                total = multiply_add(from_integers(total), scales, bias)
            else:
                total = total + bias
            store(place, total + load(place) if op.accumulate else total)


@kernel
def linear(op: Instruction, context: Context, rows: int, task: int, scratch: Pointer) -> None:
    out = Grid(pointer(op.target, FLOAT) + task * TASK_COLUMNS, op.target_stride)
    _product(op, context, rows, task, out, scratch)


@kernel
def gated(op: Instruction, context: Context, rows: int, task: int, scratch: Pointer) -> None:
    """Each panel is one vector of the gate and the matching vector that it multiplies."""
    _product(op, context, rows, task, Grid(scratch, TASK_COLUMNS), scratch)
    target = pointer(op.target, context.operand) + task * TASK_PANELS * LANES
    for row in range(rows):
        for panel in range(TASK_PANELS):
            gate = scratch + (row * TASK_COLUMNS + panel * PANEL)
            place = target + (row * op.target_stride + panel * LANES)
            store(place, silu(load(gate)) * load(gate + LANES))
