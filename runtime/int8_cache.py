"""The int8 form of the KV cache, in plain torch. The kernels follow it.

Each head's key, and each head's value, is a byte for every element and one float32 scale, so a
token's bytes depend on no other token.

A trained model's keys have a few channels far larger than the rest, which would leave the others
only a few codes. So keys are first multiplied by a Hadamard matrix, which spreads every channel
over all of them. It is orthogonal and queries are multiplied by it too, so no score changes.
"""

import torch
from torch import Tensor

LARGEST_CODE = 127
SCALE_BYTES = 4
SMALLEST_MAGNITUDE = 1e-20  # A head of zeros must not be divided by zero.


def hadamard_size(head_size: int) -> int:
    """A head is transformed in equal parts, whose size must be a power of two."""
    return head_size & -head_size


def hadamard(x: Tensor, size: int) -> Tensor:
    """The fast Walsh-Hadamard transform of every `size` neighbours in the last dimension."""
    x = x.float() * size**-0.5
    for stage in range(size.bit_length() - 1):
        first, second = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return x


def encode(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each row of the last dimension."""
    scales = x.float().abs().amax(dim=-1).clamp(min=SMALLEST_MAGNITUDE) / LARGEST_CODE
    return (x / scales[..., None]).round().to(torch.int8), scales


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    return codes * scales[..., None]
