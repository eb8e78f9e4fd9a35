"""What every kind of checkpoint offers: tensors, by the names that the families use."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from runtime.weights.lazy import Run
from runtime.weights.packed import Layout, Packed

Progress = Callable[[float], None]  # called with the share that is done
Fetch = Callable[[list[str]], None]  # called with the names of files that are not there yet
Shape = tuple[int, ...]


def no_fetch(_names: list[str]) -> None:
    """For a folder that has all that it will get."""


class Weights(ABC):
    """Memory is planned before `download`, so only `read` may need the large files.
    Several threads may call that at once.
    """

    format: str  # in a few words, such as "GGUF Q4_K_M" or "AWQ"

    @abstractmethod
    def read(
        self, name: str, shape: Shape, axes: int, transposed: bool, rows: Tensor
    ) -> Tensor | Packed:
        """Some rows of a tensor, whose first `axes` axes together number its rows.
        If it is `transposed`, it is stored with its last two axes swapped.
        """

    def layout(self, name: str, shape: Shape) -> Layout | None:
        """That of the rows which `read` gives. Before `download` it may be an estimate."""
        return None

    def runs(self, name: str, shape: Shape, rows: int) -> list[Run]:
        """A tensor has several layouts if it is put together from several stored ones."""
        return [Run(self.layout(name, shape), rows)]

    def shape(self, name: str) -> Shape | None:
        """The stored shape, if there is known to be such a tensor."""
        return None

    def download(self) -> None:  # noqa: B027
        """Fetches the files that are missing, and refuses those that are damaged."""

    def finish(self) -> list[str]:
        """Lets go of what reading needed, and returns the names that were never asked for."""
        return []
