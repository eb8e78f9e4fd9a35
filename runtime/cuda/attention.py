"""Paged attention in Triton, for prompts and single tokens alike.

A program takes one tile of rows of one sequence, for all the query heads of one kv head. Where
there are too few of those to fill the GPU, each one's keys are split among several programs, and
`combine` joins their results.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # [tiles, heads, SPLITS, SIZE + 1], if there are splits
    tiles: tl.tensor,  # [tiles, 3]: first row, number of rows, span
    positions: tl.tensor,
    page_tables: tl.tensor,
    sinks: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
    table = page_tables + tl.load(tiles + 3 * tile + 2) * table_stride
    query, at = tl.arange(0, QUERY_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    real, head = query < count * GROUP, kv_head * GROUP + query % GROUP
    place = (((first + query // GROUP) * KV_HEADS * GROUP + head) * SIZE)[:, None] + at
    q = tl.load(queries + place, real[:, None] & (at < SIZE), 0)

    earliest = tl.load(positions + first).to(tl.int32)
    position, end = (earliest + query // GROUP)[:, None], earliest + count.to(tl.int32)
    begin = tl.maximum(earliest + 1 - WINDOW, 0) // KEY_BLOCK * KEY_BLOCK
    share = tl.cdiv(tl.cdiv(end - begin, KEY_BLOCK), SPLITS) * KEY_BLOCK
    begin += split * share

    top = tl.full([QUERY_BLOCK], LOWEST, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    if sinks is not None:  # a sink is a first key whose value is zero
        top = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, top)
        total = tl.where(split == 0, 1.0, total)
    sums = tl.zeros([QUERY_BLOCK, SIZE_BLOCK], tl.float32)
    for start in range(begin, tl.minimum(begin + share, end), KEY_BLOCK):
        key = start + tl.arange(0, KEY_BLOCK)
        page = tl.load(table + key // PAGE, key < end, 0)
        stored = cache + (page * PAGE_STRIDE + (kv_head * PAGE + key % PAGE) * SIZE)[:, None] + at
        exists = (key < end)[:, None] & (at < SIZE)
        scores = tl.dot(q, tl.trans(tl.load(stored, exists, 0)), input_precision="ieee") * SCALE
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        visible = (key[None, :] <= position) & (key[None, :] > position - WINDOW)
        scores = tl.where(visible, scores * LOG2_E, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(stored + KV_HEADS * PAGE * SIZE, exists, 0)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee"
        )
        top, total = new_top, total * decay + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    if SPLITS == 1:
        tl.store(out + place, sums / total[:, None], real[:, None] & (at < SIZE))
    else:  # only tiles of one row are split
        own = partials + ((tile * KV_HEADS * GROUP + head) * SPLITS + split) * (SIZE + 1)
        tl.store(own[:, None] + at, sums / total[:, None], real[:, None] & (at < SIZE))
        tl.store(own + SIZE, top + tl.log2(total), real)


@triton.jit
def combine(
    partials: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    tile, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE_BLOCK)
    own = partials + ((tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS)) * (SIZE + 1)
    log_totals = tl.load(own + SIZE)
    weights = tl.exp2(log_totals - tl.max(log_totals))
    means = tl.load(own[:, None] + at[None, :], at[None, :] < SIZE, 0)
    mixed = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (tl.load(tiles + 3 * tile) * HEADS + head) * SIZE + at, mixed, at < SIZE)
