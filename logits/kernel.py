"""The sampler as one Triton kernel, with a program for each row. Nothing is sorted: the lowest
logit that top_k or top_p keeps is found by bisection.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from logits.device import upload
from logits.settings import NO_TOKEN, Sampling

LANES = 8192  # a lane holds every LANES-th logit of a row
LOG2_E = math.log2(math.e)
_NO_TOKEN = tl.constexpr(NO_TOKEN)


def sample(logits: Tensor, settings: Sequence[Sampling], draws: Sequence[float]) -> list[int]:
    rows, size = logits.shape
    columns = [
        (0 if s.greedy else LOG2_E / s.temperature, min(s.top_k, size), s.top_p, s.min_p, draw)
        for s, draw in zip(settings, draws, strict=True)
    ]
    table, tokens = (
        upload(columns, logits, torch.float64),
        logits.new_empty(rows, dtype=torch.int32),
    )
    depth = 1 << (size // LANES).bit_length()
    _sample[(rows,)](logits.contiguous(), table, tokens, size, LANES, depth, num_warps=32)
    return tokens.tolist()


@triton.jit
def _sample(
    logits: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, own = logits + tl.program_id(0).to(tl.int64) * SIZE, table + 5 * tl.program_id(0)
    scale, top_k = tl.load(own).to(tl.float32), tl.load(own + 1).to(tl.float32)
    top_p, min_p = tl.load(own + 2).to(tl.float32), tl.load(own + 3).to(tl.float32)
    token, top, low = _extremes(row, SIZE, LANES)
    if not tl.abs(top) < float("inf"):
        token = _NO_TOKEN
    elif scale > 0:
        if top_k > 0:  # at a scale of 0 each logit weighs 1, so weighing them is counting them
            low = _lowest_kept(row, low, top, 0.0, top_k, SIZE, LANES)
        if top_p < 1:
            total = tl.sum(_lane_totals(row, low, top, scale, 0.0, SIZE, LANES))
            low = _lowest_kept(row, low, top, scale, top_p * total, SIZE, LANES)
        totals = _lane_totals(row, low, top, scale, min_p, SIZE, LANES).to(tl.float64)
        lane, rest = _pick(totals, tl.load(own + 4) * tl.sum(totals), LANES)
        at = lane + LANES * tl.arange(0, DEPTH)
        weights = _weights(tl.load(row + at, at < SIZE, float("-inf")), low, top, scale, min_p)
        token = lane + LANES * _pick(weights.to(tl.float64), rest, DEPTH)[0]
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _extremes(row: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """The first likeliest token; its logit, or infinity if there is a NaN; the least finite one."""
    tops, places = tl.full([LANES], float("-inf"), tl.float32), tl.arange(0, LANES)
    lows = tl.full([LANES], float("inf"), tl.float32)
    for start in range(0, SIZE, LANES):
        at = start + tl.arange(0, LANES)
        x = tl.load(row + at, at < SIZE, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        places, tops = tl.where(x > tops, at, places), tl.maximum(tops, x)
        lows = tl.where(x > float("-inf"), tl.minimum(lows, x), lows)
    top = tl.max(tops)
    return tl.min(tl.where(tops == top, places, SIZE)), top, tl.min(lows)


@triton.jit
def _weights(
    x: tl.tensor, low: tl.tensor, top: tl.tensor, scale: tl.tensor, least: tl.tensor
) -> tl.tensor:
    weights = tl.exp2((tl.maximum(x, low) - top) * scale)
    return tl.where((x >= low) & (weights >= least), weights, 0.0)


@triton.jit
def _lane_totals(
    row: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    least: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros([LANES], tl.float32)
    for start in range(0, SIZE, LANES):
        at = start + tl.arange(0, LANES)
        totals += _weights(tl.load(row + at, at < SIZE, float("-inf")), low, top, scale, least)
    return totals


@triton.jit
def _lowest_kept(
    row: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The highest logit, down to `low`, from which upwards the weights add up to `wanted`."""
    high = top
    while low < high:  # both are logits of the row, so each turn rules at least one out
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        totals = tl.zeros([LANES], tl.float32)
        above, below = totals + high, totals + low
        for start in range(0, SIZE, LANES):
            at = start + tl.arange(0, LANES)
            x = tl.load(row + at, at < SIZE, float("-inf"))
            totals += _weights(x, middle, top, scale, 0.0)
            above = tl.where(x >= middle, tl.minimum(above, x), above)
            below = tl.where(x < middle, tl.maximum(below, x), below)
        if tl.sum(totals) >= wanted:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _pick(weights: tl.tensor, point: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """With the weights laid end to end: the one that holds `point`, and how far into it that is."""
    starts, at = tl.cumsum(weights, 0) - weights, tl.arange(0, COUNT)
    first = tl.min(tl.where(weights > 0, at, COUNT))  # rounding must not pick a weight of 0
    chosen = tl.max(tl.where((weights > 0) & (starts <= point), at, first))
    return chosen, point - tl.sum(tl.where(at == chosen, starts, 0.0))
