"""Paged attention, over the layout that `rotate` describes."""

from typing import NamedTuple

import numpy as np

from runtime.batch import PAGE_SIZE
from runtime.cpu.activations import tanh
from runtime.cpu.instructions import Address, Context
from runtime.cpu.kernels.rotate import Pages, head_cache
from runtime.cpu.machine import FLOAT, Pointer, kernel, pointer
from runtime.cpu.target import LANES, PANEL, TILE_ROWS
from runtime.cpu.tiles import Grid, multiply, steps_per_lane
from runtime.cpu.vectors import (
    LOG2_E,
    exp2,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_one,
)
from runtime.cpu.views import View

# Softmax is updated once a block. Blocks lie at fixed positions, so a row's result is the same
# however its sequence was cut into steps, and whatever else is in the batch.
BLOCK = 8 * PAGE_SIZE
SCORE_STRIDE = BLOCK + 16  # not a power of two, which would map every row to one cache set
TASK_QUERIES = 4 * TILE_ROWS
LOWEST = np.float32(-1e30)


class Arguments(NamedTuple):
    queries: Address
    target: View
    pages: Pages
    sinks: Address
    window: int
    scale: float
    softcap: float


def scratch_size(group: int, padded_head: int) -> int:
    return max(TASK_QUERIES, group) * (SCORE_STRIDE + padded_head + LANES)


@kernel
def _task_rows(op: Arguments, context: Context) -> int:
    """As many rows as fill a task, but few enough that every thread has work."""
    parts = -(-2 * context.threads // op.pages.kv_heads)
    return int(max(1, min(TASK_QUERIES // op.pages.group, -(-context.rows // parts))))


@kernel
def count_tasks(op: Arguments, context: Context) -> int:
    return int(op.pages.kv_heads * -(-context.rows // _task_rows(op, context)))


@kernel
def _update_online_softmax(
    op: Arguments, scores: Pointer, weights: Pointer, count: int, state: Pointer
) -> None:
    """One query's online softmax. `state` is its sums of values, its top score and its total."""
    width, scale = op.pages.padded_values, np.float32(op.scale * LOG2_E)
    tops = splat(state[width])
    for at in range(0, count, PANEL):
        tops = maximum(tops, maximum(load(scores + at), load(scores + (at + LANES))))
    top = lane_maximum(tops)
    totals = splat(0.0)
    for at in range(0, count, LANES):
        weight = exp2((load(scores + at) - splat(top)) * splat(scale))
        store(weights + at, weight)
        totals = totals + weight
    if top > state[width]:
        decay = exp2(splat((state[width] - top) * scale))
        for at in range(0, width, LANES):
            store(state + at, load(state + at) * decay)
        state[width] = top
        state[width + 1] *= lane_maximum(decay)
    state[width + 1] += lane_sum(totals)


@kernel
def _restrict(op: Arguments, scores: Pointer, count: int, end: int) -> None:
    """Caps one query's scores, and hides the keys from `end` on and those before its window."""
    if op.softcap:
        cap = splat(op.softcap / op.scale)
        for at in range(0, count, LANES):
            store(scores + at, tanh(load(scores + at) / cap) * cap)
    for hidden in range(min(end - op.window, count)):
        scores[hidden] = -np.inf
    for hidden in range(end, count):
        scores[hidden] = -np.inf


@kernel
def _head_cache(op: Arguments, context: Context, span: int, index: int, head: int) -> Pointer:
    """A page that is only fetched ahead may lie outside the span's table. The nearest will do."""
    batch = context.batch
    if op.pages.table:
        row = min(max(index - batch.first_windows[span], 0), batch.window_tables.shape[1] - 1)
        page = batch.window_tables[span, row, op.pages.table - 1]
    else:
        page = batch.page_tables[span, min(index, batch.page_tables.shape[1] - 1)]
    return head_cache(op.pages, context, page, head)


@kernel
def _attend_block(
    op: Arguments,
    context: Context,
    head: int,
    rows: tuple[int, int],
    block: int,
    states: Grid,
    scratch: Pointer,
) -> None:
    """Adds one block of keys to the states of rows that all read the same pages in it."""
    batch, size, group = context.batch, op.pages.size, op.pages.group
    first, last = rows
    count = (last - first) * group
    # The earliest row's window reaches back the furthest. Pages before it may have been freed.
    earliest = first
    for row in range(first, last):
        if batch.positions[row] < batch.positions[earliest]:
            earliest = row
    span = batch.spans[earliest]
    passed = max(batch.positions[earliest] + 1 - op.window - block, 0) // PAGE_SIZE
    length = min(BLOCK, batch.positions[last - 1] + 1 - block)
    pages, first_page = -(-length // PAGE_SIZE), block // PAGE_SIZE
    queries = pointer(op.queries, context.operand) + (head * context.rows + first) * group * size
    weights = pointer(scratch, context.operand)  # each row takes the place of its scores
    stride = SCORE_STRIDE * steps_per_lane(context.operand)
    for page in range(passed, pages):
        keys = _head_cache(op, context, span, first_page + page, head)
        scores, panels = Grid(scratch + page * PAGE_SIZE, SCORE_STRIDE), Grid(keys, PANEL * size)
        values = keys + PAGE_SIZE * size
        multiply(
            Grid(queries, size), count, panels, PAGE_SIZE // PANEL, size, scores, False, values
        )
    for query in range(count):
        own, end = query * SCORE_STRIDE, batch.positions[first + query // group] + 1 - block
        _restrict(op, scratch + own, pages * PAGE_SIZE, end)
        state = states.start + query * states.stride
        _update_online_softmax(
            op, scratch + own, weights + query * stride, pages * PAGE_SIZE, state
        )
    # Fetch the keys that come next: this sequence's next block, or else the next sequence's first.
    next_span, next_page = span, first_page + BLOCK // PAGE_SIZE
    if batch.positions[last - 1] < block + BLOCK and last < context.rows:
        next_span, next_page = batch.spans[last], 0
    for page in range(passed, pages):
        values = _head_cache(op, context, span, first_page + page, head) + PAGE_SIZE * size
        depth = min(PAGE_SIZE, (length - page * PAGE_SIZE + 1) // 2 * 2)
        left, right = (
            Grid(weights + page * PAGE_SIZE, stride),
            Grid(values, PANEL * PAGE_SIZE),
        )
        following = _head_cache(op, context, next_span, next_page + page, head)
        multiply(
            left, count, right, op.pages.padded_values // PANEL, depth, states, True, following
        )


@kernel
def _reads_block(op: Arguments, context: Context, row: int, block: int) -> bool:
    position = context.batch.positions[row]
    return bool(block <= position < block + BLOCK - 1 + op.window)


@kernel
def _same_pages(context: Context, row: int, block: int) -> bool:
    """Whether a row reads what the row before it does. One shared page implies all before it."""
    batch, last_page = context.batch, (block + BLOCK) // PAGE_SIZE - 1
    span, other = batch.spans[row], batch.spans[row - 1]
    if span == other:
        return True
    if min(batch.positions[row], batch.positions[row - 1]) < block + BLOCK:
        return False
    return bool(batch.page_tables[span, last_page] == batch.page_tables[other, last_page])


@kernel
def run_task(op: Arguments, context: Context, task: int, scratch: Pointer) -> None:
    """One kv head, for some neighbouring rows."""
    size, width, group = op.pages.value_size, op.pages.padded_values, op.pages.group
    head, part = divmod(task, count_tasks(op, context) // op.pages.kv_heads)
    first = part * _task_rows(op, context)
    last = min(first + _task_rows(op, context), context.rows)
    count = (last - first) * group
    states = Grid(scratch + count * SCORE_STRIDE, width + LANES)
    for query in range(count):
        state = states.start + query * states.stride
        for at in range(width):
            state[at] = 0
        state[width], state[width + 1] = LOWEST, 0
        if op.sinks:  # a sink is a first key whose value is zero
            sink = pointer(op.sinks, FLOAT)[head * group + query % group]
            state[width], state[width + 1] = sink / op.scale, 1
    longest = 0
    for row in range(first, last):
        longest = max(longest, context.batch.positions[row] + 1)
    for block in range(0, longest, BLOCK):
        row = first
        while row < last:
            end = row + 1
            if _reads_block(op, context, row, block):
                while (
                    end < last
                    and _reads_block(op, context, end, block)
                    and _same_pages(context, end, block)
                ):
                    end += 1
                own = Grid(states.start + (row - first) * group * states.stride, states.stride)
                _attend_block(op, context, head, (row, end), block, own, scratch)
            row = end
    for query in range(count):
        state = states.start + query * states.stride
        offset = (first + query // group) * op.target.stride + (head * group + query % group) * size
        target, share = pointer(op.target.address, context.operand) + offset, 1 / state[width + 1]
        for at in range(size):
            store_one(target + at, state[at] * np.float32(share))
