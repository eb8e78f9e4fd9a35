"""A model's settings, from a header that may hold anything. It knows which of them were read."""

import math
import re
from typing import Any

from runtime.errors import LoadError, refusal
from runtime.weights.gguf.header import Header
from runtime.weights.source import Shape

LARGEST_COUNT = 2048  # of layers, heads, experts or the dimensions of a head
LARGEST_WIDTH = 1 << 20
LONGEST_CONTEXT = 1 << 31

# These repeat a tensor's shape or another key, or matter only for images.
_REDUNDANT = re.compile(
    r"vocab_size|feed_forward_length$|^expert_(shared_)?count$|^(moe_latent_size|tensor_data_layout"
    r"|leading_dense_block_count|n_deepstack_layers|deepstack_mapping|rope\.dimension_sections"
    r"|attention\.(value_length|layer_norm_epsilon))$"
)


def damaged(reason: str) -> LoadError:
    return LoadError(f"The GGUF file is damaged: {reason}. Download or convert it again.")


class Metadata:
    """Keys are given without the architecture's name. One that has no default is required."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.architecture = architecture
        self._tensors = header.tensors
        prefix = f"{architecture}."
        self._values = {
            key.removeprefix(prefix): value
            for key, value in header.metadata.items()
            if key.startswith(prefix)
        }
        self._understood: set[str] = set()
        # A draft head is stored as further layers.
        self.layers = self.count("block_count") - self.count("nextn_predict_layers", 0)
        if self.layers < 1:
            raise damaged("all its layers belong to a draft head")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        self.ignore(key)
        if key not in self and default is None:
            raise damaged(f"it has no {self.architecture}.{key}")
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None, most: int = LARGEST_COUNT) -> int:
        """It may be zero only if that is its default."""
        return self._checked(key, self.get(key, default), 0 if default == 0 else 1, most)

    def number(self, key: str, default: float | None = None) -> float:
        """It may be zero only if that is its default."""
        value = self.get(key, default)
        if not isinstance(value, int | float) or not (0 < value < math.inf or value == default):
            raise self._absurd(key, value)
        return float(value)

    def by_layer(self, key: str, default: Any = None) -> list[int]:
        """Counts or flags, which are stored for each layer or once for all."""
        values = self.get(key, default)
        if not isinstance(values, list | tuple):
            values = [values] * self.layers
        if len(values) < self.layers:
            raise damaged(f"its {self.architecture}.{key} covers only {len(values)} layers")
        return [self._checked(key, value, 0, LARGEST_COUNT) for value in values[: self.layers]]

    def expect(self, key: str, value: Any) -> None:
        """If this key is stated, it must have the only value that we implement."""
        if self.get(key, value) != value:
            raise self.unsupported(key)

    def ignore(self, *keys: str) -> None:
        self._understood.update(keys)

    def check_understood(self) -> None:
        """Any other key must be off, since it might change the forward pass."""
        for key, value in self._values.items():
            if value and key not in self._understood and not _REDUNDANT.search(key):
                raise self.unsupported(key)

    def unsupported(self, key: str) -> LoadError:
        name = f"{self.architecture}.{key}"
        return refusal(f"its {name!r:.80} is {self._values[key]!r:.40}")

    def has(self, tensor: str) -> bool:
        return tensor in self._tensors

    def layers_with(self, tensor: str) -> list[int]:
        return [index for index in range(self.layers) if self.has(f"blk.{index}.{tensor}")]

    def shape(self, tensor: str, axes: int) -> Shape:
        if not self.has(tensor):
            raise damaged(f"it has no tensor {tensor}")
        shape = self._tensors[tensor].shape
        if len(shape) != axes or not all(0 < size <= LARGEST_WIDTH for size in shape):
            raise damaged(f"its tensor {tensor} is {list(shape)}")
        return shape

    def layer_shape(self, tensor: str, axes: int) -> Shape:
        """In the first layer that has such a tensor. All its sizes are zero if none does."""
        layers = self.layers_with(tensor)
        return self.shape(f"blk.{layers[0]}.{tensor}", axes) if layers else (0,) * axes

    def _checked(self, key: str, value: Any, least: int, most: int) -> int:
        if not isinstance(value, int) or not least <= value <= most:
            raise self._absurd(key, value)
        return int(value)

    def _absurd(self, key: str, value: Any) -> LoadError:
        return damaged(f"its {self.architecture}.{key} is {value!r:.40}")
