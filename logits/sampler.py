"""Exact sampling, with randomness that depends only on a seed and a position.

So a row's token does not depend on what else is in the batch, or on whether it was drafted.
Filters apply in transformers' order: temperature, top_k, top_p, min_p.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from logits.device import take, upload
from logits.settings import Sampling

NO_TOKEN = -1  # for a row that holds NaN, or nothing finite
FIRST_NUCLEUS = 64


def uniform(*key: int) -> float:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(logits: Tensor, settings: Sequence[Sampling], draws: Sequence[float]) -> list[int]:
    """`logits` is [rows, vocabulary]; `draws` holds a number in [0, 1) for each row."""
    groups = defaultdict(list)
    for row, own in enumerate(settings):
        groups[1 if own.greedy else own.top_k].append(row)
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    for top_k, rows in groups.items():
        part = logits if len(groups) == 1 else take(logits, rows)
        if top_k == 1:
            top, chosen = part.max(dim=-1)
        else:
            narrowed = 0 < top_k < part.shape[1]
            part, ids = part.topk(top_k) if narrowed else (part, None)
            top = part.amax(dim=-1)
            chosen = _draw(part - top[:, None], [(settings[r], draws[r]) for r in rows])
            chosen = (chosen if ids is None else ids.gather(1, chosen))[:, 0]
        tokens[upload(rows, logits)] = chosen.where(top.isfinite(), NO_TOKEN)
    return tokens.tolist()


def _draw(logits: Tensor, rows: list[tuple[Sampling, float]]) -> Tensor:
    """`logits` has a maximum of 0 in each row, and so each row's largest weight is 1."""
    columns = [(own.temperature, own.top_p, own.min_p, draw) for own, draw in rows]
    table = upload(columns, logits, torch.float64)
    temperature, top_p, floor, draw = table.split(1, dim=1)
    # On CPU, exp is up to twenty times slower than exp2 where its result underflows.
    weights = logits.div_((temperature * math.log(2)).float()).exp2_()
    if any(own.top_p < 1 for own, _ in rows):
        floor = floor.maximum(_nucleus_floor(weights, top_p))
    if any(own.top_p < 1 or own.min_p > 0 for own, _ in rows):
        weights.masked_fill_(weights < floor.float(), 0)
    totals = weights.cumsum(dim=-1, dtype=torch.float64)
    chosen = torch.searchsorted(totals, draw * totals[:, -1:], right=True)
    return chosen.clamp_(max=weights.shape[1] - 1)


def _nucleus_floor(weights: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight in each row's nucleus. Sorts only as much of a row as that needs."""
    wanted = (top_p * weights.sum(dim=-1, keepdim=True, dtype=torch.float64)).where(top_p < 1, 0)
    # The CPU selects much faster than it sorts. On a GPU, asking whether to go on costs more.
    size = weights.shape[1]
    count = min(FIRST_NUCLEUS, size) if weights.is_cpu else size
    while True:
        top = weights.topk(count).values
        inside = (top.cumsum(dim=-1, dtype=torch.float64) < wanted).sum(dim=-1, keepdim=True)
        if count == size or inside.max() < count:
            return top.gather(1, inside.clamp_(max=count - 1)).double().where(top_p < 1, 0)
        count = min(count * 8, size)
