"""Expands some rows of a quantised tensor. `index` picks them, with a tensor for each row axis."""

import torch
from torch import Tensor

METHODS = ("fp8", "mxfp4")
MXFP4_BLOCK = 32

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = torch.cat([_MAGNITUDES, -_MAGNITUDES])


def expand_fp8(
    codes: Tensor, scales: Tensor, block: tuple[int, int] | None, index: tuple[Tensor, ...]
) -> Tensor:
    """There is a scale for each block, or else one for each matrix."""
    *expert, rows = index
    values = codes.view(torch.uint8)[index].view(codes.dtype).float()
    if not block:
        return values * scales.float().reshape(*codes.shape[:-2], 1)[tuple(expert)]
    by_row = scales.float()[(*expert, rows // block[0])]
    return values * by_row.repeat_interleave(block[1], dim=1)[:, : values.shape[1]]


def expand_mxfp4(blocks: Tensor, exponents: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    """A byte holds two codes, the first in its low half. A block shares a power of two."""
    pairs = blocks[index].int()
    values = _E2M1[torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(2)]
    return torch.ldexp(values, exponents[index].int()[..., None] - 127).flatten(1)
