"""Exact sampling, with randomness that depends only on a seed and a position.

So a row's token does not depend on what else is in the batch, or on whether it was drafted.
Filters apply in transformers' order: temperature, top_k, top_p, min_p.
"""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from logits.device import take, upload
from logits.settings import NO_TOKEN, Sampling

log = logging.getLogger("reins")

FIRST_NUCLEUS = 64
BLOCK = 64

Sampler = Callable[[Tensor, Sequence[Sampling], Sequence[float]], list[int]]


def uniform(*key: int) -> float:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(logits: Tensor, settings: Sequence[Sampling], draws: Sequence[float]) -> list[int]:
    """`logits` is [rows, vocabulary], and may be overwritten. Each row's draw is in [0, 1)."""
    return _sampler(logits.device, logits.shape[1])(logits, settings, draws)


@cache
def _sampler(device: torch.device, size: int) -> Sampler:
    """On a GPU it is the kernel, if that passes a check there."""
    if device.type != "cuda":
        return _sample
    settings = [Sampling(1, 0), Sampling(1, top_p=1e-9), Sampling(1, top_k=9, min_p=1.0)]
    logits = torch.stack([torch.randperm(size, device=device) / size for _ in settings])
    try:
        from logits import kernel

        if kernel.sample(logits, settings, [0.5] * 3) == logits.argmax(dim=1).tolist():
            return kernel.sample
        fault = "it chose a wrong token"
    except Exception as error:  # such as Triton finding no C compiler
        fault = type(error).__name__
    log.warning("The sampling kernel is not used (%s). Plain PyTorch is, and is slower.", fault)
    return _sample


def _sample(logits: Tensor, settings: Sequence[Sampling], draws: Sequence[float]) -> list[int]:
    groups = defaultdict(list)
    for row, own in enumerate(settings):
        groups[1 if own.greedy else own.top_k].append(row)
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    for top_k, rows in groups.items():
        part = logits if len(groups) == 1 else take(logits, rows)
        if top_k == 1:
            top, chosen = _first_largest(part)
        else:
            narrowed = 0 < top_k < part.shape[1]
            part, ids = _largest(part, top_k) if narrowed else (part, None)
            top = part.amax(dim=-1)
            chosen = _draw(part.sub_(top[:, None]), [(settings[r], draws[r]) for r in rows])
            chosen = (chosen if ids is None else ids.gather(1, chosen))[:, 0]
        tokens[upload(rows, logits)] = chosen.where(top.isfinite(), NO_TOKEN)
    return tokens.tolist()


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`. They all lie in the blocks with the highest maxima."""
    size = values.shape[1]
    if size < max(BLOCK, 4 * count) * BLOCK:
        return values.topk(count)
    if size % BLOCK:
        values = torch.nn.functional.pad(values, (0, -size % BLOCK), value=-math.inf)
    blocks = _blocks(values)
    best = blocks.amax(dim=2).topk(count).indices
    top, at = blocks[torch.arange(len(best))[:, None], best].flatten(1).topk(count)
    # Padding is taken only where it ties with tokens that are ruled out.
    return top, (best.gather(1, at // BLOCK) * BLOCK + at % BLOCK).clamp_(max=size - 1)


def _first_largest(values: Tensor) -> tuple[Tensor, Tensor]:
    if not values.is_cpu:
        return values.max(dim=-1)
    at = torch.from_numpy(values.numpy().argmax(axis=1))  # ten times as fast as torch's
    return values.gather(1, at[:, None])[:, 0], at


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
    blocks = _blocks(weights)
    chosen, rest = _pick(blocks.sum(dim=2), draw)
    if blocks.shape[2] == 1:
        return chosen
    return chosen * BLOCK + _pick(blocks[torch.arange(len(chosen)), chosen[:, 0]], rest)[0]


def _blocks(values: Tensor) -> Tensor:
    """Torch reduces a long row much faster than it scans or sorts one."""
    size = values.shape[1]
    return values.unflatten(1, (-1, 1 if size % BLOCK or size < BLOCK**2 else BLOCK))


def _pick(weights: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
    """With the weights laid end to end: which holds a draw, and how far through it that is."""
    ends = weights.cumsum(dim=-1, dtype=torch.float64)
    point = draw.clamp(0, 1 - 1e-15) * ends[:, -1:]
    chosen = torch.searchsorted(ends, point, right=True).clamp_(max=weights.shape[1] - 1)
    return chosen, 1 - (ends.gather(1, chosen) - point) / weights.gather(1, chosen)


def _nucleus_floor(weights: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight in each row's nucleus. Sorts only as much of a row as that needs."""
    total = _blocks(weights).sum(dim=2).sum(dim=-1, keepdim=True, dtype=torch.float64)
    wanted = (top_p * total).where(top_p < 1, 0)
    size = weights.shape[1]
    count = min(FIRST_NUCLEUS, size)
    while True:
        top = _largest(weights, count)[0]
        inside = (top.cumsum(dim=-1, dtype=torch.float64) < wanted).sum(dim=-1, keepdim=True)
        if count == size or inside.max() < count:
            return top.gather(1, inside.clamp_(max=count - 1)).double().where(top_p < 1, 0)
        count = min(count * 8, size)
