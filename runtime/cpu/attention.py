"""Rotary embedding and paged attention.

One head's part of a page holds its keys, then its values, each as panels for `multiply`: keys
with a column for each token, values with a column for each dimension. Queries lie as
[kv head, row, head within the group, head_size], so those that read one kv head form a matrix.
"""

import numpy as np

from runtime.batch import PAGE_SIZE
from runtime.cpu.instructions import Context, Instruction
from runtime.cpu.machine import FLOAT, Pointer, kernel, pointer
from runtime.cpu.rowwise import normalise
from runtime.cpu.target import LANES, PANEL, TILE_ROWS
from runtime.cpu.tiles import Grid, multiply, panel_offset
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

# Softmax is updated once a block. Blocks lie at fixed positions, so a row's result is the same
# however its sequence was cut into steps, and whatever else is in the batch.
BLOCK = 8 * PAGE_SIZE
SCORE_STRIDE = BLOCK + 16  # not a power of two, which would map every row to one cache set
TASK_QUERIES = 4 * TILE_ROWS
LOWEST = np.float32(-1e30)


def scratch_size(group: int, padded_head: int) -> int:
    return max(TASK_QUERIES, group) * (2 * SCORE_STRIDE + padded_head + LANES)


@kernel
def _head_cache(op: Instruction, context: Context, page: int, head: int) -> Pointer:
    sizes = context.sizes
    offset = page * sizes.page_stride + head * PAGE_SIZE * (sizes.head_size + sizes.padded_head)
    return pointer(op.cache, context.stored) + offset


@kernel
def _rotate(op: Instruction, context: Context, row: int, head: Pointer, norm: int) -> None:
    size, half = context.sizes.head_size, context.sizes.head_size // 2
    if op.weight:
        weight = pointer(op.weight, FLOAT) + norm * size
        normalise(head, weight, head, size, context.sizes.norm_epsilon)
    for at in range(half):
        first, second = head[at], head[half + at]
        cos, sin = context.cos[row, at], context.sin[row, at]
        head[at], head[half + at] = first * cos - second * sin, second * cos + first * sin


@kernel
def rotate_and_store(op: Instruction, context: Context, row: int) -> None:
    sizes, slots, stored = context.sizes, context.batch.slots, context.stored
    size, group = sizes.head_size, sizes.heads // sizes.kv_heads
    source = pointer(op.source, FLOAT) + row * op.source_stride
    page, token = divmod(slots[row], PAGE_SIZE)
    # Values are read in pairs of tokens, and a stale partner could be NaN, which no zero cancels.
    lone = token % 2 == 0 and (row + 1 == len(slots) or slots[row + 1] != slots[row] + 1)
    for head in range(sizes.kv_heads):
        queries = pointer(op.target, context.operand) + (head * len(slots) + row) * group * size
        first = source + head * group * size
        for member in range(group):
            _rotate(op, context, row, first + member * size, 0)
        for at in range(group * size):
            store_one(queries + at, first[at])
        key = source + (sizes.heads + head) * size
        value = key + sizes.kv_heads * size
        _rotate(op, context, row, key, 1)
        keys = _head_cache(op, context, page, head)
        values = keys + PAGE_SIZE * size
        keys = keys + token // PANEL * PANEL * size
        for at in range(size):
            store_one(keys + panel_offset(at, token % PANEL, stored), key[at])
            panel = values + at // PANEL * PANEL * PAGE_SIZE
            store_one(panel + panel_offset(token, at % PANEL, stored), value[at])
            if lone:
                store_one(panel + panel_offset(token + 1, at % PANEL, stored), 0.0)


@kernel
def _task_rows(context: Context) -> int:
    """As many rows as fill a task, but few enough that every thread has work."""
    sizes, rows = context.sizes, len(context.batch.tokens)
    parts = -(-2 * context.threads // sizes.kv_heads)
    return max(1, min(TASK_QUERIES // (sizes.heads // sizes.kv_heads), -(-rows // parts)))


@kernel
def count_tasks(context: Context) -> int:
    return context.sizes.kv_heads * -(-len(context.batch.tokens) // _task_rows(context))


@kernel
def _soften(
    scores: Pointer, weights: Pointer, count: int, scale: float, state: Pointer, width: int
) -> None:
    """One query's online softmax. `state` is its sums of values, its top score and its total."""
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
def _attend_block(
    op: Instruction,
    context: Context,
    head: int,
    rows: tuple[int, int],
    block: int,
    states: Grid,
    scratch: Pointer,
) -> None:
    """Adds one block of keys to the states of rows that all read the same pages in it."""
    batch, sizes = context.batch, context.sizes
    size, width, group = sizes.head_size, sizes.padded_head, sizes.heads // sizes.kv_heads
    first, last = rows
    count = (last - first) * group
    table = batch.page_tables[batch.spans[last - 1]]
    length = min(BLOCK, batch.positions[last - 1] + 1 - block)
    pages, first_page = -(-length // PAGE_SIZE), block // PAGE_SIZE
    queries = (
        pointer(op.source, context.operand) + (head * len(batch.tokens) + first) * group * size
    )
    weights = pointer(scratch + count * SCORE_STRIDE, context.operand)
    for page in range(pages):
        keys = _head_cache(op, context, table[first_page + page], head)
        scores = Grid(scratch + page * PAGE_SIZE, SCORE_STRIDE)
        panels, values = Grid(keys, PANEL * size), keys + PAGE_SIZE * size
        multiply(
            Grid(queries, size), count, panels, PAGE_SIZE // PANEL, size, scores, False, values
        )
    scale = np.float32(LOG2_E / np.sqrt(size))
    for query in range(count):
        row_scores = scratch + query * SCORE_STRIDE
        end = batch.positions[first + query // group] + 1 - block
        for hidden in range(min(end - op.window, length)):
            row_scores[hidden] = -np.inf
        for hidden in range(end, pages * PAGE_SIZE):
            row_scores[hidden] = -np.inf
        state = states.start + query * states.stride
        _soften(row_scores, weights + query * SCORE_STRIDE, pages * PAGE_SIZE, scale, state, width)
    for page in range(pages):
        values = _head_cache(op, context, table[first_page + page], head) + PAGE_SIZE * size
        later = table[min(first_page + page + BLOCK // PAGE_SIZE, len(table) - 1)]
        depth = min(PAGE_SIZE, (length - page * PAGE_SIZE + 1) // 2 * 2)
        left, right = (
            Grid(weights + page * PAGE_SIZE, SCORE_STRIDE),
            Grid(values, PANEL * PAGE_SIZE),
        )
        following = _head_cache(op, context, later, head)
        multiply(left, count, right, width // PANEL, depth, states, True, following)


@kernel
def _reads_block(op: Instruction, context: Context, row: int, block: int) -> bool:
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
def attend(op: Instruction, context: Context, task: int, scratch: Pointer) -> None:
    """One kv head, for some neighbouring rows."""
    batch, sizes = context.batch, context.sizes
    size, width, group = sizes.head_size, sizes.padded_head, sizes.heads // sizes.kv_heads
    head, part = divmod(task, count_tasks(context) // sizes.kv_heads)
    first = part * _task_rows(context)
    last = min(first + _task_rows(context), len(batch.tokens))
    count = (last - first) * group
    states = Grid(scratch + 2 * count * SCORE_STRIDE, width + LANES)
    for query in range(count):
        state = states.start + query * states.stride
        for at in range(width + 2):
            state[at] = LOWEST if at == width else 0
    longest = 0
    for row in range(first, last):
        longest = max(longest, batch.positions[row] + 1)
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
        offset = (first + query // group) * op.target_stride + (head * group + query % group) * size
        target, share = pointer(op.target, context.operand) + offset, 1 / state[width + 1]
        for at in range(size):
            store_one(target + at, state[at] * np.float32(share))
