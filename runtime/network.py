"""The interface behind which the two ways to run a model stand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from runtime.batch import Span
from runtime.geometry import Geometry
from runtime.operations import Operations, Precision
from runtime.weights.lazy import Lazy

SAMPLE_ROWS = 64


class CostShares(NamedTuple):
    """What the scheduler needs to predict a step's time."""

    attention: float = 0.0  # attending to one key, as a share of the rest of a row's arithmetic
    output: float = 0.0  # computing a row's logits, likewise
    experts: float = 0.0  # the routed experts' share of the weights that one row reads
    chosen: float = 1.0  # the share of the experts that one row chooses


class Network(ABC):
    """It knows its sizes before its weights are laid out, so that memory can be checked first."""

    geometry: Geometry
    format = "safetensors"  # of the checkpoint
    vocab_size: int
    head_parameters: int
    row_parameters: int  # those in the layers that one token passes through
    expert_parameters = 0  # of all the routed experts, chosen or not
    most_revocable = 0  # how many tokens a recurrent state can stay behind its sequence
    paged = True  # False if keys and values are part of that state

    def cost_shares(self) -> CostShares:
        widths = sum(h.queries * (h.score_size + h.value_size) for h in self.geometry.attention)
        routing, row = self.geometry.routing, self.row_parameters
        chosen = routing.chosen / routing.experts if routing else 1
        experts = self.expert_parameters * chosen / (row + self.head_parameters)
        return CostShares(widths / row, self.head_parameters / row, experts, chosen)

    @abstractmethod
    def packed_samples(self, precision: Precision) -> list[Lazy]:
        """A few rows in each layout that it will have, to check the kernels with."""

    @abstractmethod
    def weight_bytes(self, precision: Precision) -> int:
        """How much memory `load` will still take."""

    @abstractmethod
    def slot_bytes(self, ops: Operations) -> int:
        """The size of one sequence's recurrent state, or 0 if there is none."""

    @abstractmethod
    def copy_state(self, source: int, target: int) -> None: ...

    @abstractmethod
    def load(self, ops: Operations) -> None: ...

    @abstractmethod
    def runner(self) -> Callable[[Sequence[Span]], Tensor]:
        """Call it again whenever the cache is allocated."""
