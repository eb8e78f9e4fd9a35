"""Weights for timing and checking. They keep activations near 1, and are the same each time."""

import zlib
from functools import lru_cache

import torch
from torch import Tensor

from runtime.weights.source import Shape, Weights


class RandomWeights(Weights):
    format = "random"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensor = lru_cache(maxsize=4)(self._generate)

    def read(self, name: str, shape: Shape, axes: int, transposed: bool, rows: Tensor) -> Tensor:
        return self._tensor(name, shape).flatten(0, axes - 1)[rows]

    def finish(self) -> list[str]:
        self._tensor.cache_clear()
        return []

    def _generate(self, name: str, shape: Shape) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self._device)
        is_factor = "norm" in name or "scal" in name
        return (1 + noise / 8 if is_factor else noise.div_(shape[-1] ** 0.5)).bfloat16()
