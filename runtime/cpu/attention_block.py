"""Attention over one block of keys, for rows that all read the same pages in it.

With an int8 cache the products are of integers, which are faster. Each query, and each
query's weights in the block, are rounded to int16 for that, and the scales are applied outside.

Throughout, `op` is the `Arguments` of the `attend` kernel.
"""

from typing import Any

import numpy as np

from runtime.batch import PAGE_SIZE
from runtime.cpu.activations import tanh
from runtime.cpu.codes import LARGEST_QUERY, LARGEST_WEIGHT, encode
from runtime.cpu.instructions import Context
from runtime.cpu.latent import add_latent_scores, latent_scratch_size
from runtime.cpu.machine import INDEX, Pointer, address_of, is_byte, kernel, pointer, prefetch
from runtime.cpu.pages import Pages, head_keys, page_of, scales_after, values_after
from runtime.cpu.softmax import weigh_scores
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import CACHE_LINE, STREAMS, Grid, Streams, multiply, quarters, steps_per_lane
from runtime.cpu.vectors import LOG2_E, first_lanes, load, multiply_add, splat, store
from runtime.int8_cache import SCALE_BYTES

# Softmax is updated once a block. Blocks lie at fixed positions, so a row's result is the same
# however its sequence was cut into steps, and whatever else is in the batch.
BLOCK_PAGES = 8
BLOCK = BLOCK_PAGES * PAGE_SIZE
SCORE_STRIDE = BLOCK + 16  # not a power of two, which would map every row to one cache set
SCALE = BLOCK  # where a query's row of scores has room for the scale of its int16 codes
# Before the scores lie the scales of the block's keys and values, and two blocks' addresses.
SCORES_START = 2 * BLOCK + 4 * BLOCK_PAGES


def block_scratch_size(queries: int, padded_head: int) -> int:
    """Of all that uses the spare room after the scores, latent attention needs the most."""
    return SCORES_START + queries * SCORE_STRIDE + latent_scratch_size(queries, padded_head)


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
def _gather_scales(
    pages: Pages, addresses: Pointer, passed: int, length: int, out: Pointer
) -> None:
    """The keys', and a block later the values'. A stale value's scale could be NaN, which no
    weight of zero cancels, so it becomes 0.
    """
    for page in range(-(-length // PAGE_SIZE)):
        keys, values = scales_after(pages, pointer(addresses[page], pages.kind))
        live = 0 if page < passed else length - page * PAGE_SIZE
        for token in range(0, PAGE_SIZE, LANES):
            own = out + (page * PAGE_SIZE + token)
            store(own, load(keys + token))
            store(own + BLOCK, first_lanes(live - token, load(values + token), splat(0.0)))


@kernel
def _rescale(scores: Pointer, count: int, factors: Pointer, common: float) -> None:
    for at in range(0, count, LANES):
        store(scores + at, load(scores + at) * (load(factors + at) * splat(common)))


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
    """For one query."""
    width, scale = op.pages.padded_values, np.float32(op.scale * LOG2_E)
    if is_byte(op.pages.kind):
        _restrict(op, scores, count, end)
        weigh_scores(state, width, scores, scores, count, scale)
        _rescale(scores, count, scales + BLOCK, 1.0)
        scores[SCALE] = encode(scores, count, LARGEST_WEIGHT, weights)
    else:
        _restrict(op, scores, count, end)
        weigh_scores(state, width, scores, weights, count, scale)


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
def _multiply_keys(
    pages: Pages,
    addresses: Pointer,
    passed: int,
    length: int,
    queries: Grid,
    count: int,
    scores: Pointer,
) -> None:
    size, end = pages.size, -(-length // PAGE_SIZE)
    for page in range(passed, end):
        keys = pointer(addresses[page], pages.kind)
        if is_byte(pages.kind):
            for at in range(0, 2 * PAGE_SIZE, CACHE_LINE // SCALE_BYTES):
                prefetch(scales_after(pages, keys)[0] + at)
        right, out = Grid(keys, PANEL * size), Grid(scores + page * PAGE_SIZE, SCORE_STRIDE)
        ahead = _ahead(
            pages, addresses, page, end, PAGE_SIZE * size, PAGE_SIZE * pages.padded_values
        )
        multiply(queries, count, right, PAGE_SIZE // PANEL, size, out, False, ahead)


@kernel
def _add_values(
    pages: Pages,
    addresses: Pointer,
    passed: int,
    length: int,
    weights: Grid,
    count: int,
    sums: Grid,
) -> None:
    end = -(-length // PAGE_SIZE)
    for page in range(passed, end):
        values = values_after(pages, pointer(addresses[page], pages.kind))
        depth = min(PAGE_SIZE, (length - page * PAGE_SIZE + 1) // 2 * 2)
        left = Grid(weights.start + page * PAGE_SIZE, weights.stride)
        right = Grid(values, PANEL * PAGE_SIZE)
        ahead = _ahead(pages, addresses + BLOCK_PAGES, page, end, 0, PAGE_SIZE * pages.size)
        multiply(left, count, right, pages.padded_values // PANEL, depth, sums, True, ahead)


@kernel
def _add_scaled(sums: Grid, count: int, width: int, scores: Pointer, states: Grid) -> None:
    for query in range(count):
        own, state = sums.start + query * sums.stride, states.start + query * states.stride
        scale = splat(scores[query * SCORE_STRIDE + SCALE])
        for at in range(0, width, LANES):
            store(state + at, multiply_add(load(own + at), scale, load(state + at)))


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
    size, group, width, left_kind = pages.size, pages.group, pages.padded_values, pages.left_kind
    count, length = (last - first) * group, min(BLOCK, positions[last - 1] + 1 - block)
    scales, addresses, scores = scratch, pointer(scratch + 2 * BLOCK, INDEX), scratch + SCORES_START
    spare = scores + count * SCORE_STRIDE  # for the queries' codes, and then for sums of codes
    passed = _find_pages(op, context, head, rows, block, addresses)

    given = pointer(op.queries, context.operand) + (head * context.rows + first) * group * size
    queries = pointer(given, left_kind)
    if is_byte(pages.kind):
        queries = pointer(spare, left_kind)
        for query in range(count):
            scale = encode(given + query * size, size, LARGEST_QUERY, queries + query * size)
            scores[query * SCORE_STRIDE + SCALE] = scale
    _multiply_keys(pages, addresses, passed, length, Grid(queries, size), count, scores)

    padded_length = -(-length // PAGE_SIZE) * PAGE_SIZE
    if is_byte(pages.kind):
        _gather_scales(pages, addresses, passed, length, scales)
        for query in range(count):
            own = scores + query * SCORE_STRIDE
            _rescale(own, padded_length, scales, own[SCALE])
    if op.latent_queries.address:
        page_range = passed, padded_length // PAGE_SIZE
        add_latent_scores(op, head, rows, addresses, page_range, Grid(scores, SCORE_STRIDE), spare)

    # Each query's weights take the place of its scores.
    weights = Grid(pointer(scores, left_kind), SCORE_STRIDE * steps_per_lane(left_kind))
    for query in range(count):
        own, own_weights = scores + query * SCORE_STRIDE, weights.start + query * weights.stride
        end = positions[first + query // group] + 1 - block
        state = states.start + query * states.stride
        _scores_to_weights(op, own, own_weights, padded_length, end, state, scales)

    sums = states
    if is_byte(pages.kind):
        sums = Grid(spare, width)
        for at in range(0, count * width, LANES):
            store(spare + at, splat(0.0))
    _add_values(pages, addresses, passed, length, weights, count, sums)
    if is_byte(pages.kind):
        _add_scaled(sums, count, width, scores, states)
