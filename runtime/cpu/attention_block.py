"""Attention over one block of keys, for rows that all read the same pages in it.

Throughout, `op` is the `Arguments` of the `attend` kernel.
"""

from typing import Any

import numpy as np

from runtime.batch import PAGE_SIZE
from runtime.cpu.activations import tanh
from runtime.cpu.instructions import Context
from runtime.cpu.machine import INDEX, Pointer, address_of, is_byte, kernel, pointer, prefetch
from runtime.cpu.pages import Pages, head_keys, page_of, scales_after, values_after
from runtime.cpu.softmax import weigh_scores
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import CACHE_LINE, STREAMS, Grid, Streams, multiply, quarters, steps_per_lane
from runtime.cpu.vectors import LOG2_E, first_lanes, load, splat, store

# Softmax is updated once a block. Blocks lie at fixed positions, so a row's result is the same
# however its sequence was cut into steps, and whatever else is in the batch.
BLOCK_PAGES = 8
BLOCK = BLOCK_PAGES * PAGE_SIZE
SCORE_STRIDE = BLOCK + 16  # not a power of two, which would map every row to one cache set
# Before the scores lie the scales of the block's keys and values, and two blocks' addresses.
BLOCK_SCRATCH = 2 * BLOCK + 4 * BLOCK_PAGES


@kernel
def _ahead(pages: Pages, addresses: Pointer, page: int, end: int, start: int, size: int) -> Streams:
    """What to fetch during one page's product, so that `size` elements from `start` in each page
    before `end` arrive. Four pages at a time arrive sooner than one after the other.
    """
    first, turn = page - page % STREAMS, page % STREAMS
    if first + STREAMS > end:
        return quarters(pointer(addresses[page], pages.kind) + start, size)
    offset = start + turn * (size // STREAMS)
    return (
        pointer(addresses[first], pages.kind) + offset,
        pointer(addresses[first + 1], pages.kind) + offset,
        pointer(addresses[first + 2], pages.kind) + offset,
        pointer(addresses[first + 3], pages.kind) + offset,
    )


@kernel
def _gather_scales(pages: Pages, addresses: Pointer, length: int, out: Pointer) -> None:
    """The keys', and a block later the values'. Those past `length` are stale, and become 0."""
    for at in range(0, -(-length // PAGE_SIZE) * PAGE_SIZE, LANES):
        page, token = divmod(at, PAGE_SIZE)
        keys, values = scales_after(pages, pointer(addresses[page], pages.kind))
        store(out + at, load(keys + token))
        store(out + (BLOCK + at), first_lanes(length - at, load(values + token), splat(0.0)))


@kernel
def _restrict(op: Any, scores: Pointer, count: int, end: int) -> None:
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
def _scores_to_weights(
    op: Any,
    scores: Pointer,
    weights: Pointer,
    count: int,
    end: int,
    state: Pointer,
    scales: Pointer,
) -> None:
    """For one query. Products see only an int8 cache's codes, so its scales are applied here."""
    if is_byte(op.pages.kind):
        for at in range(0, count, LANES):
            store(scores + at, load(scores + at) * load(scales + at))
    _restrict(op, scores, count, end)
    weigh_scores(state, op.pages.padded_values, scores, count, np.float32(op.scale * LOG2_E))
    for at in range(0, count, LANES):
        weight = load(scores + at)
        if is_byte(op.pages.kind):
            weight = weight * load(scales + (BLOCK + at))
        store(weights + at, weight)


@kernel
def _find_pages(
    op: Any, context: Context, head: int, rows: tuple[int, int], block: int, addresses: Pointer
) -> int:
    """Writes the address of the head's keys in each of this block's pages, and then in those that
    come next. Returns how many of the block's pages every row's window has passed.
    """
    batch, (first, last), first_page = context.batch, rows, block // PAGE_SIZE
    # The earliest row's window reaches back the furthest. Pages before it may have been freed.
    earliest = first
    for row in range(first, last):
        if batch.positions[row] < batch.positions[earliest]:
            earliest = row
    span = batch.spans[earliest]
    # Next comes this sequence's next block, or else the next sequence's first.
    next_span, next_page = span, first_page + BLOCK_PAGES
    if batch.positions[last - 1] < block + BLOCK and last < context.rows:
        next_span, next_page = batch.spans[last], 0
    for index in range(BLOCK_PAGES):
        own = page_of(op.pages, batch, span, first_page + index)
        following = page_of(op.pages, batch, next_span, next_page + index)
        addresses[index] = address_of(head_keys(op.pages, own, head))
        addresses[BLOCK_PAGES + index] = address_of(head_keys(op.pages, following, head))
    return int(max(batch.positions[earliest] + 1 - op.window - block, 0) // PAGE_SIZE)


@kernel
def attend_block(
    op: Any,
    context: Context,
    head: int,
    rows: tuple[int, int],
    block: int,
    states: Grid,
    scratch: Pointer,
) -> None:
    """Adds the keys from position `block` on to the softmax states of these rows' queries."""
    pages, positions, (first, last) = op.pages, context.batch.positions, rows
    size, group, width = pages.size, pages.group, pages.padded_values
    scales, addresses = scratch, pointer(scratch + 2 * BLOCK, INDEX)
    scores = scratch + BLOCK_SCRATCH
    weights = pointer(scores, context.operand)  # each row takes the place of its scores
    weight_stride = SCORE_STRIDE * steps_per_lane(context.operand, context.operand)
    passed = _find_pages(op, context, head, rows, block, addresses)
    count, length = (last - first) * group, min(BLOCK, positions[last - 1] + 1 - block)
    end = -(-length // PAGE_SIZE)

    queries = pointer(op.queries, context.operand) + (head * context.rows + first) * group * size
    for page in range(passed, end):
        keys = pointer(addresses[page], pages.kind)
        if is_byte(pages.kind):
            for at in range(0, 2 * PAGE_SIZE, CACHE_LINE // 4):
                prefetch(scales_after(pages, keys)[0] + at)
        left, right = Grid(queries, size), Grid(keys, PANEL * size)
        out = Grid(scores + page * PAGE_SIZE, SCORE_STRIDE)
        ahead = _ahead(pages, addresses, page, end, PAGE_SIZE * size, PAGE_SIZE * width)
        multiply(left, count, right, PAGE_SIZE // PANEL, size, out, False, ahead)

    if is_byte(pages.kind):
        _gather_scales(pages, addresses, length, scales)
    for query in range(count):
        own, own_weights = scores + query * SCORE_STRIDE, weights + query * weight_stride
        seen = positions[first + query // group] + 1 - block
        state = states.start + query * states.stride
        _scores_to_weights(op, own, own_weights, end * PAGE_SIZE, seen, state, scales)

    for page in range(passed, end):
        values = values_after(pages, pointer(addresses[page], pages.kind))
        depth = min(PAGE_SIZE, (length - page * PAGE_SIZE + 1) // 2 * 2)
        left = Grid(weights + page * PAGE_SIZE, weight_stride)
        right = Grid(values, PANEL * PAGE_SIZE)
        ahead = _ahead(pages, addresses + BLOCK_PAGES, page, end, 0, PAGE_SIZE * size)
        multiply(left, count, right, width // PANEL, depth, states, True, ahead)
