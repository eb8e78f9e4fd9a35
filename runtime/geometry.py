"""The shapes and settings that operations need to know. They hold no weights.

Those that own part of the cache compare by identity, so each layer has an object of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from runtime.batch import MOST_REVOCABLE


class Function(IntEnum):
    IDENTITY = 0
    SILU = 1
    GELU = 2  # the approximation by tanh
    SIGMOID = 3
    SQUARED_RELU = 4
    SOFTCAP = 5  # limit * tanh(x / limit)
    CLAMPED_SWIGLU = 6  # gpt-oss's: it also clamps the value that it gates, and adds 1 to it


class Activation(NamedTuple):
    function: int = Function.IDENTITY
    limit: float = 0.0
    alpha: float = 0.0


IDENTITY = Activation()
SILU = Activation(Function.SILU)
GELU = Activation(Function.GELU)
SIGMOID = Activation(Function.SIGMOID)
SQUARED_RELU = Activation(Function.SQUARED_RELU)


@dataclass(frozen=True)
class Rope:
    """Rotates the first 2n dimensions of a head, pairing each of the first n with one n later."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Heads:
    """One layer's attention."""

    queries: int
    kv: int
    size: int  # of a query or a key
    value_size: int
    scale: float
    rope: Rope | None = None
    window: int | None = None  # how many tokens a query sees
    softcap: float = 0.0
    sinks: bool = False  # whether each head has a score that attends to nothing
    borrows: "Heads | None" = None  # an earlier layer, whose keys and values this one reads
    # In latent attention there is one kv head, and each value is also the rest of its key. `size`
    # then counts only the rotated part, which is all that is stored as a key.
    latent: bool = False

    @property
    def group(self) -> int:
        return self.queries // self.kv

    @property
    def score_size(self) -> int:
        """How many products make up one score."""
        return self.size + self.value_size if self.latent else self.size

    @property
    def widest(self) -> int:
        """The size of a key or of a value, whichever is larger."""
        return max(self.size, self.value_size)

    def subgroup(self, most: int) -> int:
        """Latent attention has one large group, which kernels cut into equal parts of at most so
        many queries. Other groups stay whole.
        """
        if not self.latent:
            return self.group
        return max(size for size in range(1, most + 1) if self.group % size == 0)


@dataclass(frozen=True, eq=False)
class Convolution:
    """One layer's causal convolution, with a filter for each channel."""

    channels: int
    taps: int
    activation: Activation = IDENTITY
    passed: int = 0  # further columns, which are copied as they are

    @property
    def ring_shape(self) -> tuple[int, int]:
        """Of the recent inputs that a sequence keeps. Position p is in row p % rows."""
        return MOST_REVOCABLE + self.taps - 1, self.channels


@dataclass(frozen=True, eq=False)
class Recurrence:
    """One layer's linear recurrence. Each head's state S is [key size, value size].

    With step = softplus(input + bias) and decay = exp(rate * step), a token does this:
        S = decay * S + outer(key, update), and its result is query @ S + skip * value.
    In Mamba-2, update = step * value. Under the delta rule, queries and keys are normalised,
    and update = sigmoid(beta) * (value - decay * key @ S).

    An input row is queries, keys, values, a step for each head, and under the delta rule a beta.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta_rule: bool

    @property
    def widths(self) -> tuple[int, int, int, int]:
        keys, gates = self.key_heads * self.key_size, self.heads * (2 if self.delta_rule else 1)
        return keys, keys, self.heads * self.value_size, gates

    @property
    def ring_shape(self) -> tuple[int, int]:
        return MOST_REVOCABLE, sum(self.widths)


L2_EPSILON = 1e-6  # The delta rule's normalisation adds it to each sum of squares.


class Routing(NamedTuple):
    """How a router's logits become a choice of experts."""

    experts: int
    chosen: int
    sigmoid: bool = False  # and otherwise softmax
    normalized: bool = True  # whether the chosen experts' weights are made to sum to 1
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1  # A group ranks by the sum of its two best scores.


@dataclass(frozen=True, eq=False)
class Geometry:
    attention: tuple[Heads, ...]
    convolutions: tuple[Convolution, ...] = ()
    recurrences: tuple[Recurrence, ...] = ()
    routing: Routing | None = None
    query_scale: Callable[[Tensor], Tensor] | None = None  # a factor for each position
