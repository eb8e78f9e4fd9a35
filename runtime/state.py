"""What a recurrent model remembers of one sequence, besides its pages."""

import copy
from typing import Any

import torch


class State:
    def __init__(self) -> None:
        self.cache: Any = None  # transformers' own, made by the first pass that needs it

    def copy(self) -> "State":
        return copy.deepcopy(self)

    @property
    def nbytes(self) -> int:
        held = [
            value for layer in getattr(self.cache, "layers", ()) for value in vars(layer).values()
        ]
        held += [item for value in held if isinstance(value, dict) for item in value.values()]
        return sum(value.nbytes for value in held if isinstance(value, torch.Tensor))
