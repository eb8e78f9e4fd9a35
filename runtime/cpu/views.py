"""How kernels see activations. A row's memory goes on past its width, so that a vector that
starts inside it may always be read whole.
"""

from typing import Any, NamedTuple

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import BFLOAT, FLOAT, Pointer, kernel, pointer
from runtime.cpu.target import LANES
from runtime.cpu.vectors import Vector, first_lanes, load, store


class View(NamedTuple):
    address: Address = 0
    stride: int = 0  # in elements
    width: int = 0
    narrow: bool = False  # whether it holds bfloat16, and not float32
    outputs_only: bool = False  # whether it has only the rows that need logits
    fanout: int = 1  # how many rows it has for each of those


@kernel
def count_rows(view: View, context: Context) -> int:
    return (len(context.batch.outputs) if view.outputs_only else context.rows) * view.fanout


@kernel
def task_for_each_row(op: Any, context: Context) -> int:
    return int(count_rows(op.target, context))


@kernel
def floats(view: View, row: int) -> Pointer:
    """For a view that is known to hold float32."""
    return pointer(view.address, FLOAT) + row * view.stride


@kernel
def read(view: View, row: int, column: int) -> Vector:
    at = row * view.stride + column
    if view.narrow:
        return load(pointer(view.address, BFLOAT) + at)
    return load(pointer(view.address, FLOAT) + at)


@kernel
def write(view: View, row: int, column: int, value: Vector, count: int, add: bool) -> None:
    """Writes or adds up to `count` lanes. No other thread may be writing to this row."""
    if add:
        value = value + read(view, row, column)
    if count < LANES:
        value = first_lanes(count, value, read(view, row, column))
    at = row * view.stride + column
    if view.narrow:
        store(pointer(view.address, BFLOAT) + at, value)
    else:
        store(pointer(view.address, FLOAT) + at, value)
