"""A causal convolution. Inputs from before the batch come from the sequence's ring."""

from typing import NamedTuple

from runtime.batch import FIRST_ROW, STATE
from runtime.cpu.activations import activate
from runtime.cpu.instructions import Address, Context
from runtime.cpu.kernels.remember import Ring, ring_row
from runtime.cpu.machine import (
    FLOAT,
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    first_lanes,
    load,
    multiply_add,
    splat,
    store,
)
from runtime.cpu.views import View, floats, task_for_each_row
from runtime.geometry import Activation


class Arguments(NamedTuple):
    source: View
    target: View
    ring: Ring  # It is as wide as there are channels.
    filters: Address
    taps: int
    activation: Activation


count_tasks = task_for_each_row


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    batch, channels, filters = context.batch, op.ring.width, pointer(op.filters, FLOAT)
    extent, position = batch.extents[batch.spans[row]], batch.positions[row]
    target, sums = floats(op.target, row), filters + op.taps * channels  # They start as the bias.
    for back in range(min(op.taps, position + 1)):
        if row - back >= extent[FIRST_ROW]:
            source = floats(op.source, row - back)
        else:
            source = ring_row(op.ring, extent[STATE], position - back)
        tap = filters + (op.taps - 1 - back) * channels
        for at in range(0, channels, LANES):
            store(target + at, multiply_add(load(source + at), load(tap + at), load(sums + at)))
        sums = target
    for at in range(0, channels, LANES):
        activated = activate(op.activation, load(target + at), splat(1.0))
        store(target + at, first_lanes(channels - at, activated, splat(0.0)))
    for at in range(channels, op.target.width):
        target[at] = floats(op.source, row)[at]
