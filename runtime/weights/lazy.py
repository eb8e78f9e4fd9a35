"""Tensors that are described now and read later, so that no large one is ever held twice."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2 << 20
CHUNK_ROWS = 64  # A chunk is a multiple of this, so that it fills whole panels on CPU.


@dataclass(frozen=True)
class Lazy:
    """Like a tensor, it has a shape, and indexing it with row numbers gives those rows."""

    shape: tuple[int, ...]
    read: Callable[[Tensor], Tensor]

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.read(rows)

    def whole(self) -> Tensor:
        return self[torch.arange(self.shape[0])]

    def take(self, order: Tensor) -> "Lazy":
        """These rows, in this order."""
        return Lazy((len(order), *self.shape[1:]), lambda rows: self[order[rows]])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Lazy":
        """Applies `function` to each element, in float32."""
        return Lazy(self.shape, lambda rows: function(self[rows].float()))


def constant(value: float, *shape: int) -> Lazy:
    return Lazy(shape, lambda rows: torch.full((len(rows), *shape[1:]), value))


def concatenate(parts: Sequence[Lazy]) -> Lazy:
    starts = list(accumulate((part.shape[0] for part in parts), initial=0))
    ends = torch.tensor(starts[1:])

    def read(rows: Tensor) -> Tensor:
        owners = torch.bucketize(rows, ends, right=True)
        pieces = [parts[i][rows[owners == i] - starts[i]] for i in owners.unique().tolist()]
        if len(pieces) == 1:
            return pieces[0]
        joined = torch.cat([piece.to(pieces[0].device) for piece in pieces])
        return joined[owners.argsort(stable=True).argsort()]

    return Lazy((starts[-1], *parts[0].shape[1:]), read)


def chunks(rows: int, shape: Sequence[int]) -> Iterator[Tensor]:
    """Cuts `rows` row numbers into runs that are small enough to read at once."""
    step = CHUNK_ROWS * max(1, CHUNK_ELEMENTS // (CHUNK_ROWS * math.prod(shape[1:])))
    return (torch.arange(start, min(start + step, rows)) for start in range(0, rows, step))


def equal(first: Lazy, second: Lazy) -> bool:
    runs = chunks(first.shape[0], first.shape)
    return all(torch.equal(first[rows].float(), second[rows].float()) for rows in runs)
