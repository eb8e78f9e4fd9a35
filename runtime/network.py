"""The interface behind which the two ways to run a model stand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from runtime.batch import Span
from runtime.operations import Geometry, Operations


class Network(ABC):
    """It knows its sizes before its weights are laid out, so that memory can be checked first."""

    geometry: Geometry
    vocab_size: int
    head_parameters: int
    row_parameters: int  # those in the layers that one token passes through
    recurrent = False  # a sequence has state besides its pages
    paged = True  # False if its keys and values are part of that state

    @abstractmethod
    def weight_bytes(self, ops: Operations) -> int:
        """How much memory `load` will still take."""

    @abstractmethod
    def load(self, ops: Operations) -> None: ...

    @abstractmethod
    def runner(self) -> Callable[[Sequence[Span]], Tensor]:
        """Call it again whenever the cache is allocated."""
