"""An activation, which may gate other values."""

from typing import NamedTuple

from runtime.cpu.activations import activate
from runtime.cpu.instructions import Context
from runtime.cpu.machine import (
    Pointer,
    kernel,
)
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    load,
    splat,
)
from runtime.cpu.views import View, floats, read, task_for_each_row, write
from runtime.geometry import Activation


class Arguments(NamedTuple):
    source: View  # It may be a single column.
    times: View  # It may be absent.
    target: View
    activation: Activation
    scale: float
    add: bool


count_tasks = task_for_each_row


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    source, width = floats(op.source, row), op.target.width
    for at in range(0, width, LANES):
        x = splat(source[0]) if op.source.width == 1 else load(source + at)
        times = read(op.times, row, at) if op.times.address else splat(1.0)
        result = activate(op.activation, x, times) * splat(op.scale)
        write(op.target, row, at, result, width - at, op.add)
