"""Paged attention in Triton, for prompts and single tokens alike.

A program takes tiles (see `tiles`) for GROUP query heads that share a kv head. What varies from
step to step is all in `work`, so that a graph can replay the launch.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)


@triton.jit
def _load_values(
    places: tl.tensor, is_value: tl.tensor, scales: tl.tensor, scale_offset: tl.tensor, q: tl.tensor
) -> tl.tensor:
    """In the type of `q`."""
    values = tl.load(places, is_value, 0)
    if scales is not None:
        # In float16, a weight times a scale could underflow, so the values are scaled.
        values = values.to(tl.float32) * tl.load(scales + scale_offset)[:, None]
    return values.to(q.dtype)


@triton.jit(do_not_specialize=["window_page"])
def attend(
    queries: tl.tensor,
    latent_queries: tl.tensor,  # Only latent attention has them.
    cache: tl.tensor,
    key_scales: tl.tensor,  # Only an int8 cache has scales.
    value_scales: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,  # [parts, heads, VALUE_SIZE]
    log_totals: tl.tensor,  # [parts, heads]
    first_parts: tl.tensor,  # [rows + 1]
    positions: tl.tensor,
    work: tl.tensor,  # the number of tiles; the tiles; and the page tables that they point to
    sinks: tl.tensor,
    window_page: tl.tensor,  # which one holds this layer, if any does
    IN_WINDOW_PAGES: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    first_head, query = tl.program_id(0) * GROUP, tl.arange(0, QUERY_BLOCK)
    head, kv_head = first_head + query % GROUP, first_head // (HEADS // KV_HEADS)
    at = tl.arange(0, SIZE_BLOCK)[None, :]
    column = tl.arange(0, VALUE_BLOCK)[None, :]
    is_value = column < VALUE_SIZE
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        tile = work + 1 + 7 * index
        first, count = tl.load(tile), tl.load(tile + 1)
        begin, end = tl.load(tile + 2), tl.load(tile + 3)
        part = tl.load(tile + 4)
        table = work + (tl.load(tile + 6) + window_page if IN_WINDOW_PAGES else tl.load(tile + 5))
        row = first + tl.minimum(query // GROUP, count - 1)
        place = (row * HEADS + head)[:, None]
        q = tl.load(queries + place * SIZE + at, at < SIZE, 0)
        if latent_queries is not None:
            latent_q = tl.load(latent_queries + place * VALUE_SIZE + column, is_value, 0)
        position = tl.load(positions + row)
        earliest = tl.min(position)
        if WINDOW > 0:
            begin = tl.maximum(begin, earliest + 1 - WINDOW)
            clear = begin
        else:  # every row sees every key before this
            clear = (
                begin + tl.maximum(tl.minimum(end, earliest) - begin, 0) // KEY_BLOCK * KEY_BLOCK
            )

        top = tl.full([QUERY_BLOCK], LOWEST, tl.float32)
        total = tl.zeros([QUERY_BLOCK], tl.float32)
        if sinks is not None:  # a sink is a first key whose value is zero
            top = tl.where(part == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, top)
            total = tl.where(part == 0, 1.0, total)
        sums = tl.zeros([QUERY_BLOCK, VALUE_BLOCK], tl.float32)
        for masked in tl.static_range(WINDOW > 0, 2):
            for start in range(clear if masked else begin, end if masked else clear, KEY_BLOCK):
                key = start + tl.arange(0, KEY_BLOCK)
                read = tl.minimum(key, end - 1) if masked else key
                page = tl.load(table + read // PAGE * TABLE_STRIDE).to(tl.int64)
                token = kv_head * PAGE + read % PAGE
                key_offset = page * PAGE_STRIDE + token * SIZE
                value_offset = page * PAGE_STRIDE + token * VALUE_SIZE
                stored = cache + value_offset[:, None] + column + KV_HEADS * PAGE * SIZE
                scale_offset = page * SCALE_STRIDE + token
                keys = tl.load(cache + key_offset[:, None] + at, at < SIZE, 0)
                scores = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee")
                if key_scales is not None:
                    scores *= tl.load(key_scales + scale_offset)[None, :]
                if latent_queries is not None:
                    values = _load_values(stored, is_value, value_scales, scale_offset, q)
                    scores = tl.dot(latent_q, tl.trans(values), scores, input_precision="ieee")
                if SOFTCAP > 0:
                    scores = SOFTCAP / SCALE * (2 * tl.sigmoid(2 * SCALE / SOFTCAP * scores) - 1)
                if masked:
                    visible = key[None, :] <= tl.minimum(position, end - 1)[:, None]
                    if WINDOW > 0:
                        visible &= key[None, :] > position[:, None] - WINDOW
                    scores = tl.where(visible, scores, float("-inf"))
                new_top = tl.maximum(top, tl.max(scores, 1) * (SCALE * LOG2_E))
                weights = tl.exp2(scores * (SCALE * LOG2_E) - new_top[:, None])
                decay = tl.exp2(top - new_top)
                if latent_queries is None:
                    values = _load_values(stored, is_value, value_scales, scale_offset, q)
                sums = tl.dot(
                    weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee"
                )
                top, total = new_top, total * decay + tl.sum(weights, 1)

        total = tl.maximum(total, 1e-30)  # a window may have left this part no keys
        sums /= total[:, None]
        first_part = tl.load(first_parts + row)
        real, whole = query < count * GROUP, tl.load(first_parts + row + 1) == first_part + 1
        tl.store(out + place * VALUE_SIZE + column, sums, (real & whole)[:, None] & is_value)
        own, partial = (first_part + part) * HEADS + head, real & ~whole
        if tl.max(partial.to(tl.int32)) > 0:
            tl.store(means + own[:, None] * VALUE_SIZE + column, sums, partial[:, None] & is_value)
            tl.store(log_totals + own, top + tl.log2(total), partial)


@triton.jit
def combine(
    means: tl.tensor,
    log_totals: tl.tensor,
    first_parts: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PART_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Some heads of one row. A padding row has no parts, and becomes zeros."""
    row, at = tl.program_id(0), tl.arange(0, VALUE_BLOCK)
    head = tl.minimum(tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), HEADS - 1)
    first, last = tl.load(first_parts + row), tl.load(first_parts + row + 1)
    if last - first != 1:
        top = tl.full([HEAD_BLOCK], LOWEST, tl.float32)
        total = tl.full([HEAD_BLOCK], 1e-30, tl.float32)
        sums = tl.zeros([HEAD_BLOCK, VALUE_BLOCK], tl.float32)
        for start in range(first, last, PART_BLOCK):
            part = start + tl.arange(0, PART_BLOCK)[:, None]
            own = part * HEADS + head[None, :]
            logs = tl.load(log_totals + own, part < last, float("-inf"))
            inside = (part < last)[:, :, None] & (at < VALUE_SIZE)[None, None, :]
            values = tl.load(means + own[:, :, None] * VALUE_SIZE + at[None, None, :], inside, 0)
            new_top = tl.maximum(top, tl.max(logs, 0))
            weights, decay = tl.exp2(logs - new_top[None, :]), tl.exp2(top - new_top)
            sums = sums * decay[:, None] + tl.sum(values * weights[:, :, None], 0)
            top, total = new_top, total * decay + tl.sum(weights, 0)
        place = ((row * HEADS + head) * VALUE_SIZE)[:, None] + at[None, :]
        tl.store(out + place, sums / total[:, None], at[None, :] < VALUE_SIZE)
