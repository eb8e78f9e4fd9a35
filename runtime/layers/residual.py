"""How mixers and feed-forwards join the residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from runtime.layers.parameters import Norm, Scalar
from runtime.operations import Operations, Rows


class Block(Protocol):
    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows: ...


@dataclass(eq=False)
class Normed:
    """A block with a norm before it, after it, or both."""

    before: Norm | None
    block: Block
    after: Norm | None = None

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        if self.before:
            x = self.before(ops, x)
        if not self.after:
            return self.block(ops, x, add_to)
        return self.after(ops, self.block(ops, x), add_to, in_place=add_to is None)


@dataclass(eq=False)
class Sum:
    """Blocks that read the same input, which must not be what they add to."""

    blocks: Sequence[Block]

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        for block in self.blocks:
            add_to = block(ops, x, add_to)
        return add_to


@dataclass(eq=False)
class Layer:
    """Each block in turn reads the residual stream and adds to it. Only the mixer looks at other
    tokens.
    """

    mixer: Block | None
    feed_forwards: Sequence[Block]
    scale: Scalar | None = None  # of the whole stream, after the layer
