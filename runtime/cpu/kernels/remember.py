"""Copies each sequence's last rows into its ring, where a later pass finds them."""

from typing import NamedTuple

from runtime.batch import FIRST_ROW, ROW_COUNT, STATE
from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import (
    FLOAT,
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.views import View, floats


class Ring(NamedTuple):
    address: Address  # in slot 0
    slot_stride: int
    length: int
    width: int


class Arguments(NamedTuple):
    source: View
    ring: Ring


@kernel
def ring_row(ring: Ring, slot: int, position: int) -> Pointer:
    offset = slot * ring.slot_stride + position % ring.length * ring.width
    return pointer(ring.address, FLOAT) + offset


@kernel
def count_tasks(op: Arguments, context: Context) -> int:
    return context.rows


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    batch, source = context.batch, floats(op.source, row)
    extent = batch.extents[batch.spans[row]]
    if row + op.ring.length >= extent[FIRST_ROW] + extent[ROW_COUNT]:
        target = ring_row(op.ring, extent[STATE], batch.positions[row])
        for at in range(op.ring.width):
            target[at] = source[at]
