"""The small parts of a layer that hold weights, and a way to find any part of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import TypeVar

import torch

from runtime.operations import Operations, Rows
from runtime.weights.lazy import Lazy

Part = TypeVar("Part")


@dataclass(eq=False)
class Vectors:
    """A few vectors of one length, which are loaded as the rows of one tensor."""

    rows: Sequence[Lazy]

    def load(self, ops: Operations) -> None:
        self.tensor = ops.vector(torch.stack([row.whole().float().cpu() for row in self.rows]))


@dataclass(eq=False)
class Norm:
    weight: Lazy
    epsilon: float
    groups: int = 1

    def load(self, ops: Operations) -> None:
        self._weight = ops.vector(self.weight.whole())

    def __call__(
        self, ops: Operations, x: Rows, add_to: Rows = None, in_place: bool = False
    ) -> Rows:
        return ops.norm(
            x, self._weight, self.epsilon, groups=self.groups, in_place=in_place, add_to=add_to
        )


@dataclass(eq=False)
class Scalar:
    source: Lazy

    def load(self, ops: Operations) -> None:
        self.value = float(self.source.whole())


def find(root: object, kind: type[Part] | tuple[type[Part], ...]) -> list[Part]:
    """Each part of this kind in a tree of dataclasses and lists, once, in order."""

    def walk(node: object) -> Iterator[Part]:
        if isinstance(node, kind):
            yield node
        elif isinstance(node, list | tuple):
            for child in node:
                yield from walk(child)
        elif is_dataclass(node):
            yield from walk(list(vars(node).values()))

    return list(dict.fromkeys(walk(root)))
