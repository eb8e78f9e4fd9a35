"""Codes of any width, stored with no bit wasted.

A code is cut into planes of 8, 4, 2 or 1 bits: one of 6 bits has a plane of 4 and one of 2. In a
plane's 32-bit word, the lowest bits of the four bytes hold four neighbouring codes, and the bits
above them hold the next four. One shift and one mask thus give the operand of a byte product.
"""

from typing import NamedTuple

import torch
from torch import Tensor

WORD_BYTES = 4


class Plane(NamedTuple):
    bits: int
    shift: int  # where its bits lie in a code


def planes_of(bits: int) -> list[Plane]:
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [Plane(width, sum(widths[:index])) for index, width in enumerate(widths)]


def to_planes(codes: Tensor, bits: int) -> list[Tensor]:
    """From uint8 [rows, inputs] to int32 [rows, inputs * plane's bits / 32] for each plane."""
    planes = []
    for plane in planes_of(bits):
        own = codes if plane.bits == bits else (codes >> plane.shift) & (2**plane.bits - 1)
        words, used = own.contiguous().view(torch.int32), plane.bits
        while used < 8:  # Each pair of words becomes one, whose bytes are twice as full.
            pairs = words.view(torch.int64)
            words, used = (pairs >> (32 - used)).bitwise_or_(pairs).to(torch.int32), 2 * used
        planes.append(words)
    return planes


def from_planes(words: Tensor, bits: int) -> Tensor:
    """The codes of rows that each hold their planes end to end."""
    data, planes = words.view(torch.uint8), planes_of(bits)
    parts = data.split([data.shape[1] // bits * plane.bits for plane in planes], dim=1)
    pieces = [
        spread(part, plane.bits, WORD_BYTES) << plane.shift
        for part, plane in zip(parts, planes, strict=True)
    ]
    return sum(pieces[1:], pieces[0])


def spread(data: Tensor, bits: int, run: int) -> Tensor:
    """Gives each value a byte. Each `run` bytes hold that many values in their lowest bits, then
    as many in the bits above.
    """
    runs = data.unflatten(1, (-1, run))
    if run % 8 == 0:  # Words shift much faster, and the mask clears what crosses between bytes.
        runs = runs.clone(memory_format=torch.contiguous_format).view(torch.int64)
    out = runs.new_empty(*runs.shape[:2], 8 // bits, runs.shape[2])
    for index, part in enumerate(out.unbind(2)):
        torch.bitwise_right_shift(runs, index * bits, out=part)
    return out.flatten(1).view(torch.uint8).bitwise_and_(2**bits - 1)
