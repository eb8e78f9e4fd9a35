"""Linear layers. A task is a few panels of the weight, for a block of rows."""

from runtime.cpu.instructions import Context, Instruction
from runtime.cpu.machine import FLOAT, Pointer, kernel, pointer
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import Grid, multiply
from runtime.cpu.vectors import load, silu, splat, store

TASK_PANELS = 2
TASK_COLUMNS = TASK_PANELS * PANEL


@kernel
def count_tasks(op: Instruction) -> int:
    return int(op.width // TASK_COLUMNS)


@kernel
def _product(op: Instruction, context: Context, rows: int, task: int, out: Grid) -> None:
    if op.bias:
        bias = pointer(op.bias, FLOAT) + task * TASK_COLUMNS
        for row in range(rows):
            for column in range(0, TASK_COLUMNS, LANES):
                place = out.start + (row * out.stride + column)
                store(place, load(bias + column) + (load(place) if op.accumulate else splat(0.0)))
    size = TASK_COLUMNS * op.depth
    weights = Grid(pointer(op.weight, context.stored) + task * size, PANEL * op.depth)
    left = Grid(pointer(op.source, context.operand), op.source_stride)
    accumulate = op.accumulate != 0 or op.bias != 0
    multiply(left, rows, weights, TASK_PANELS, op.depth, out, accumulate, weights.start + size)


@kernel
def linear(op: Instruction, context: Context, rows: int, task: int) -> None:
    out = Grid(pointer(op.target, FLOAT) + task * TASK_COLUMNS, op.target_stride)
    _product(op, context, rows, task, out)


@kernel
def gated(op: Instruction, context: Context, rows: int, task: int, scratch: Pointer) -> None:
    """Each panel is one vector of the gate and the matching vector that it multiplies."""
    _product(op, context, rows, task, Grid(scratch, TASK_COLUMNS))
    target = pointer(op.target, context.operand) + task * TASK_PANELS * LANES
    for row in range(rows):
        for panel in range(TASK_PANELS):
            gate = scratch + (row * TASK_COLUMNS + panel * PANEL)
            place = target + (row * op.target_stride + panel * LANES)
            store(place, silu(load(gate)) * load(gate + LANES))
