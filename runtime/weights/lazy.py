"""Tensors that are described now and read later, so that no large one is ever held twice."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.weights.packed import Layout, Packed, join, unpacked

CHUNK_ELEMENTS = 2 << 20
CHUNK_ROWS = 64  # A chunk is a multiple of this, so that it fills whole panels on CPU.


class Run(NamedTuple):
    """Neighbouring rows that are stored alike."""

    layout: Layout | None  # None if they are not quantised
    rows: int


@dataclass(frozen=True)
class Lazy:
    """Like a tensor, it has a shape, and indexing it with row numbers gives those rows."""

    shape: tuple[int, ...]
    read: Callable[[Tensor], Tensor | Packed]  # Rows are packed if they have one layout.
    list_runs: Callable[[], list[Run]] | None = None  # Without it, nothing is quantised.

    def __getitem__(self, rows: Tensor) -> Tensor:
        return unpacked(self.read(rows))

    @property
    def runs(self) -> list[Run]:
        return self.list_runs() if self.list_runs else [Run(None, self.shape[0])]

    @property
    def layout(self) -> Layout | None:
        """The one that all its rows have, if there is one."""
        first, *others = self.runs
        return None if others else first.layout

    def packed(self, rows: Tensor) -> Packed:
        """For one that has a `layout`."""
        found = self.read(rows)
        assert isinstance(found, Packed), "the layout promised packed rows"
        return found

    def whole(self) -> Tensor:
        return self[torch.arange(self.shape[0])]

    def take(self, order: Tensor) -> "Lazy":
        """These rows, in this order."""

        def list_runs() -> list[Run]:
            runs = self.runs
            ends = torch.tensor([run.rows for run in runs]).cumsum(0)
            owners = torch.bucketize(order, ends, right=True)
            taken = torch.stack(owners.unique_consecutive(return_counts=True), dim=1).tolist()
            return _merged([Run(runs[owner].layout, rows) for owner, rows in taken])

        return Lazy((len(order), *self.shape[1:]), lambda rows: self.read(order[rows]), list_runs)

    def unpacked(self) -> "Lazy":
        return Lazy(self.shape, self.__getitem__)

    def transposed(self, count: int) -> "Lazy":
        """Transposes each of the `count` matrices that lie end to end in it. That unpacks them,
        since their groups would run the wrong way.
        """
        height, width = self.shape[0] // count, self.shape[1]

        def read(rows: Tensor) -> Tensor:
            needed, places = (rows // width).unique(return_inverse=True)
            matrices = self[(needed[:, None] * height + torch.arange(height)).flatten()]
            return matrices.reshape(-1, height, width)[places, :, rows % width]

        return Lazy((count * width, height), read)

    def as_stored(self) -> "Lazy":
        """With its columns as they lie, and not in the order of the inputs."""
        if not (self.layout and self.layout.order):
            return self
        plain = replace(self.layout, order=())
        runs = [Run(plain, self.shape[0])]
        return Lazy(self.shape, lambda rows: replace(self.packed(rows), layout=plain), lambda: runs)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Lazy":
        """Applies `function` to each element, in float32."""
        return Lazy(self.shape, lambda rows: function(self[rows].float()))


def in_memory(tensor: Tensor) -> Lazy:
    return Lazy(tuple(tensor.shape), lambda rows: tensor[rows])


def constant(value: float, *shape: int) -> Lazy:
    return Lazy(shape, lambda rows: torch.full((len(rows), *shape[1:]), value))


def concatenate(parts: Sequence[Lazy]) -> Lazy:
    starts = list(accumulate((part.shape[0] for part in parts), initial=0))
    ends = torch.tensor(starts[1:])

    def read(rows: Tensor) -> Tensor | Packed:
        owners = torch.bucketize(rows, ends, right=True)
        pieces = [parts[i].read(rows[owners == i] - starts[i]) for i in owners.unique().tolist()]
        if len(pieces) == 1:
            return pieces[0]
        return _joined(pieces)[owners.argsort(stable=True).argsort()]

    def list_runs() -> list[Run]:
        return _merged([run for part in parts for run in part.runs])

    return Lazy((starts[-1], *parts[0].shape[1:]), read, list_runs)


def chunks(rows: int, shape: Sequence[int]) -> Iterator[Tensor]:
    """Cuts `rows` row numbers into runs that are small enough to read at once."""
    step = CHUNK_ROWS * max(1, CHUNK_ELEMENTS // (CHUNK_ROWS * math.prod(shape[1:])))
    return (torch.arange(start, min(start + step, rows)) for start in range(0, rows, step))


def equal(first: Lazy, second: Lazy) -> bool:
    runs = chunks(first.shape[0], first.shape)
    return all(torch.equal(first[rows].float(), second[rows].float()) for rows in runs)


def _joined(pieces: Sequence[Tensor | Packed]) -> Tensor | Packed:
    packed = [piece for piece in pieces if isinstance(piece, Packed)]
    if len(packed) == len(pieces) and all(each.layout == packed[0].layout for each in packed):
        return join(packed)
    tensors = [unpacked(piece) for piece in pieces]
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors])


def _merged(runs: Sequence[Run]) -> list[Run]:
    alike = groupby(runs, key=lambda run: run.layout)
    return [Run(layout, sum(run.rows for run in own)) for layout, own in alike]
