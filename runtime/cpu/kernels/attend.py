"""Paged attention. A task is one kv head for some neighbouring rows. If that makes too few tasks,
each takes only one segment of the keys, and the last to finish merges their results.
"""

from typing import NamedTuple

import numpy as np

from runtime.batch import PAGE_SIZE
from runtime.cpu.attention_block import BLOCK, attend_block, block_scratch_size
from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import FLOAT, INDEX, Pointer, atomic_add, kernel, pointer
from runtime.cpu.pages import Pages
from runtime.cpu.softmax import STATE_EXTRA, TOP, TOTAL, clear_state, merge_state
from runtime.cpu.target import TILE_ROWS
from runtime.cpu.tiles import Grid
from runtime.cpu.vectors import LOG2_E, store_one
from runtime.cpu.views import View
from runtime.geometry import Heads

# Each segment has a softmax of its own, and they are merged in order even if one task takes them
# all. Like blocks they lie at fixed positions, so splitting changes no bit of the result.
SEGMENT = 4 * BLOCK
TASK_QUERIES = 4 * TILE_ROWS
FEWEST_LATENT_QUERIES = 5  # Fewer would not pay for reading and transposing the values again.
ENOUGH_TASKS = 4  # for each thread; with so many, the keys are not split
MOST_PARTIALS = 1024  # rows times segments


class Arguments(NamedTuple):
    queries: Address
    latent_queries: View  # They may be absent.
    target: View
    pages: Pages
    sinks: Address
    window: int
    scale: float
    softcap: float
    partials: Address  # the states of every task, while the keys are split
    finished: Address  # how many of its segments each task of rows has done; zeros between uses


class Split(NamedTuple):
    """How the work of one kv head is cut into tasks."""

    rows: int  # in each task
    row_tasks: int
    key_tasks: int  # 1, or one for each segment
    first_segment: int


def task_group(heads: Heads, threads: int) -> int:
    """How many of a row's queries one task takes. The parts of latent attention's one group pass
    for kv heads that lie in the same place, so that one short sequence can occupy several threads.
    """
    share = -(-heads.queries // threads)
    return heads.subgroup(min(max(share, FEWEST_LATENT_QUERIES), TASK_QUERIES))


def scratch_size(group: int, padded_head: int) -> int:
    queries = max(TASK_QUERIES, group)
    return 2 * queries * (padded_head + STATE_EXTRA) + block_scratch_size(queries, padded_head)


def partials_size(queries: int, padded_head: int) -> int:
    return MOST_PARTIALS * queries * (padded_head + STATE_EXTRA)


@kernel
def _segments_seen(op: Arguments, positions: np.ndarray, first: int, last: int) -> tuple[int, int]:
    """The first that any of these rows attends to, and the one after the last."""
    lowest = highest = positions[first]
    for row in range(first, last):
        lowest, highest = min(lowest, positions[row]), max(highest, positions[row])
    return max(lowest + 1 - op.window, 0) // SEGMENT, highest // SEGMENT + 1


@kernel
def _split(op: Arguments, positions: np.ndarray, rows: int, threads: int) -> Split:
    height = max(1, TASK_QUERIES // op.pages.group)
    row_tasks = -(-rows // height)
    if 0 < op.pages.kv_heads * row_tasks < ENOUGH_TASKS * threads:
        first, end = _segments_seen(op, positions, 0, rows)
        if end - first > 1 and rows * (end - first) <= MOST_PARTIALS:
            return Split(height, row_tasks, end - first, first)
    # Otherwise tasks get few enough rows that every thread has work.
    parts = -(-2 * threads // op.pages.kv_heads)
    height = max(1, min(height, -(-rows // parts)))
    return Split(height, -(-rows // height), 1, 0)


@kernel
def count_tasks(op: Arguments, context: Context) -> int:
    split = _split(op, context.batch.positions, context.rows, context.threads)
    return int(op.pages.kv_heads * split.row_tasks * split.key_tasks)


@kernel
def _reads_block(op: Arguments, position: int, block: int) -> bool:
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
def _attend_segment(
    op: Arguments,
    context: Context,
    head: int,
    rows: tuple[int, int],
    segment: int,
    states: Grid,
    scratch: Pointer,
) -> None:
    """Leaves in `states` the softmax of this segment's keys alone."""
    (first, last), group, positions = rows, op.pages.group, context.batch.positions
    for query in range((last - first) * group):
        clear_state(states.start + query * states.stride, op.pages.padded_values)
    for block in range(segment * SEGMENT, (segment + 1) * SEGMENT, BLOCK):
        row = first
        while row < last:
            end = row + 1
            if _reads_block(op, positions[row], block):
                while (
                    end < last
                    and _reads_block(op, positions[end], block)
                    and _same_pages(context, end, block)
                ):
                    end += 1
                own = Grid(states.start + (row - first) * group * states.stride, states.stride)
                attend_block(op, context, head, (row, end), block, own, scratch)
            row = end


@kernel
def _begin(op: Arguments, head: int, count: int, totals: Grid) -> None:
    width, group = op.pages.padded_values, op.pages.group
    for query in range(count):
        state = totals.start + query * totals.stride
        clear_state(state, width)
        if op.sinks:  # a sink is a first key whose value is zero
            sink = pointer(op.sinks, FLOAT)[head * group + query % group]
            state[width + TOP], state[width + TOTAL] = sink / op.scale, 1


@kernel
def _merge(op: Arguments, count: int, totals: Grid, states: Grid) -> None:
    width, scale = op.pages.padded_values, np.float32(op.scale * LOG2_E)
    for query in range(count):
        other = states.start + query * states.stride
        merge_state(totals.start + query * totals.stride, width, other, scale)


@kernel
def _finish(op: Arguments, count: int, totals: Grid, target: Pointer) -> None:
    """`target` is the place of the first row's first query."""
    size, group = op.pages.value_size, op.pages.group
    for query in range(count):
        state = totals.start + query * totals.stride
        own = target + (query // group * op.target.stride + query % group * size)
        share = np.float32(1 / state[op.pages.padded_values + TOTAL])
        for at in range(size):
            store_one(own + at, state[at] * share)


@kernel
def run_task(op: Arguments, context: Context, task: int, scratch: Pointer) -> None:
    positions, group = context.batch.positions, op.pages.group
    split = _split(op, positions, context.rows, context.threads)
    row_task, key_task = divmod(task, split.key_tasks)
    head, part = divmod(row_task, split.row_tasks)
    first = part * split.rows
    last = min(first + split.rows, context.rows)
    count, stride = (last - first) * group, op.pages.padded_values + STATE_EXTRA
    totals, states = Grid(scratch, stride), Grid(scratch + count * stride, stride)
    rest = scratch + 2 * count * stride
    _begin(op, head, count, totals)
    if split.key_tasks == 1:
        for segment in range(*_segments_seen(op, positions, first, last)):
            _attend_segment(op, context, head, (first, last), segment, states, rest)
            _merge(op, count, totals, states)
    else:
        earlier = (head * context.rows + first) * group * split.key_tasks
        partials = pointer(op.partials, FLOAT) + earlier * stride
        own = Grid(partials + key_task * count * stride, stride)
        _attend_segment(op, context, head, (first, last), split.first_segment + key_task, own, rest)
        finished = pointer(op.finished, INDEX) + row_task
        if atomic_add(finished, 1) + 1 < split.key_tasks:
            return
        finished[0] = 0
        for index in range(split.key_tasks):
            _merge(op, count, totals, Grid(partials + index * count * stride, stride))
    offset = first * op.target.stride + head * group * op.pages.value_size
    _finish(op, count, totals, pointer(op.target.address, context.operand) + offset)
