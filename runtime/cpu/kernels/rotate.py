"""Rotates queries and keys, and lays them and the values out for attention.

Keys and values go where `pages` describes. Queries lie as [kv head, row, head within the group,
head size], so those that read one kv head form a matrix.
"""

from typing import NamedTuple

import numpy as np

from runtime.batch import PAGE_SIZE
from runtime.cpu.codes import encode
from runtime.cpu.instructions import Address, Context
from runtime.cpu.kernels.norm import sum_of_squares
from runtime.cpu.machine import FLOAT, Pointer, is_byte, kernel, pointer
from runtime.cpu.pages import Pages, head_keys, scales_after, values_after
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import panel_offset
from runtime.cpu.vectors import load, splat, store, store_one
from runtime.cpu.views import View, floats, task_for_each_row
from runtime.int8_cache import LARGEST_CODE

QUERY, KEY, VALUE = range(3)


class Arguments(NamedTuple):
    queries: View
    keys: View  # They and the values may be absent.
    values: View
    target: View
    pages: Pages
    first_angle: int
    pairs: int  # of dimensions that are rotated
    norms: Address
    norm_count: int
    epsilon: float
    hadamard_size: int


count_tasks = task_for_each_row


@kernel
def _copy(source: Pointer, target: Pointer, count: int) -> None:
    """It may write up to a vector more."""
    for at in range(0, count, LANES):
        store(target + at, load(source + at))


@kernel
def _hadamard(head: Pointer, count: int, size: int) -> None:
    """See `int8_cache.hadamard`."""
    for at in range(0, count, LANES):
        store(head + at, load(head + at) * splat(1 / np.sqrt(size)))
    distance = 1
    while distance < size:
        for pair in range(count // 2):
            at = pair + (pair & -distance)  # the next index whose bit for this distance is 0
            first, second = head[at], head[at + distance]
            head[at], head[at + distance] = first + second, first - second
        distance *= 2


@kernel
def _prepare(op: Arguments, context: Context, row: int, head: Pointer, role: int) -> None:
    """Normalises and rotates a copy of one head."""
    size, pairs = op.pages.size, op.pairs
    if role < op.norm_count:
        weight = pointer(op.norms, FLOAT) + role * size
        scale = splat(1 / np.sqrt(sum_of_squares(head, size) / size + op.epsilon))
        for at in range(0, size, LANES):
            store(head + at, load(head + at) * scale * load(weight + at))
    if role == VALUE:
        return
    first_angle = row * context.cos.shape[1] + op.first_angle
    cos = pointer(context.cos.ctypes.data, FLOAT) + first_angle
    sin = pointer(context.sin.ctypes.data, FLOAT) + first_angle
    for at in range(pairs):
        first, second = head[at], head[pairs + at]
        head[at] = first * cos[at] - second * sin[at]
        head[pairs + at] = second * cos[at] + first * sin[at]
    if is_byte(op.pages.kind):
        _hadamard(head, size, op.hadamard_size)


@kernel
def _store_key_and_value(
    op: Arguments, context: Context, row: int, head: int, scratch: Pointer
) -> None:
    slots, kind = context.batch.slots[op.pages.table], op.pages.kind
    size = op.pages.size
    page, token = divmod(slots[row], PAGE_SIZE)
    keys = head_keys(op.pages, page, head)
    key_scales, value_scales = scales_after(op.pages, keys)
    _copy(floats(op.keys, row) + head * size, scratch, size)
    _prepare(op, context, row, scratch, KEY)
    if is_byte(op.pages.kind):
        key_scales[token] = encode(scratch, size, LARGEST_CODE, scratch)
    panel = keys + token // PANEL * PANEL * size
    for at in range(size):
        store_one(panel + panel_offset(at, token % PANEL, kind), scratch[at])

    _copy(floats(op.values, row) + head * op.pages.value_size, scratch, op.pages.value_size)
    _prepare(op, context, row, scratch, VALUE)
    if is_byte(op.pages.kind):
        value_scales[token] = encode(scratch, op.pages.value_size, LARGEST_CODE, scratch)
    # Values are read in pairs of tokens, and a stale partner could be NaN, which no zero cancels.
    lone = token % 2 == 0 and (row + 1 == len(slots) or slots[row + 1] != slots[row] + 1)
    for at in range(op.pages.value_size):
        panel = values_after(op.pages, keys) + at // PANEL * PANEL * PAGE_SIZE
        store_one(panel + panel_offset(token, at % PANEL, kind), scratch[at])
        if lone:
            store_one(panel + panel_offset(token + 1, at % PANEL, kind), 0.0)


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    size, group = op.pages.size, op.pages.group
    scale = context.query_scales[row] if len(context.query_scales) else np.float32(1)
    for head in range(op.pages.kv_heads):
        target = pointer(op.target.address, context.operand)
        for member in range(group):
            _copy(floats(op.queries, row) + (head * group + member) * size, scratch, size)
            _prepare(op, context, row, scratch, QUERY)
            query = target + ((head * context.rows + row) * group + member) * size
            for at in range(size):
                store_one(query + at, scratch[at] * scale)
        if op.keys.address and (head == 0 or op.pages.head_stride):
            _store_key_and_value(op, context, row, head, scratch)
