"""A checkpoint's tensors, by name."""

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from runtime.errors import LoadError

Progress = Callable[[float], None]  # called with the share that is done
Fetch = Callable[[list[str]], None]  # called with the names of files that are not there yet

SINGLE_FILE = "model.safetensors"
_DTYPES = {"F32": torch.float32, "F16": torch.float16}


def no_fetch(_names: list[str]) -> None:
    """For a folder that has all that it will get."""


class Weights(ABC):
    def __contains__(self, name: str) -> bool:
        return False

    @abstractmethod
    def read(self, name: str, *shape: int) -> torch.Tensor: ...

    def unread(self) -> list[str]:
        return []


class RandomWeights(Weights):
    """For timing and checking. They keep activations near 1, and are the same each time."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        noise = torch.randn(shape, generator=self._generator, device=self._generator.device)
        scaled = 1 + noise / 8 if "norm" in name else noise.div_(shape[-1] ** 0.5)
        return scaled.bfloat16()


class StoredWeights(Weights):
    """Reads each tensor once, and knows which were never asked for."""

    def __init__(self, folder: Path, progress: Progress, fetch: Fetch = no_fetch) -> None:
        self._folder = folder
        self._progress = progress
        self._fetch = fetch
        self._read = 0

    @cached_property
    def _unread(self) -> dict[str, Path]:
        """Listed on first use, so that a model which cannot be served is not downloaded."""
        names: dict[str, Path] = {}
        for file in weight_files(self._folder, self._fetch):
            with _opened(file) as tensors:
                names |= dict.fromkeys(tensors.keys(), file)
        return names

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._unread:
            raise LoadError(f"The checkpoint has no tensor {name}. Check that it is complete.")
        # Opened for each tensor, so that the file's pages do not stay resident beside our copy.
        with safe_open(self._unread.pop(name), "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise LoadError(
                f"Tensor {name} is {tensor.dtype} {list(tensor.shape)}, but config.json describes "
                f"unquantised {list(shape)}. Check that the files belong together."
            )
        self._read += 1
        self._progress(self._read / (self._read + len(self._unread)))
        return tensor

    def unread(self) -> list[str]:
        return [name for name in self._unread if not name.endswith("rotary_emb.inv_freq")]


def weight_files(folder: Path, fetch: Fetch) -> list[Path]:
    names, index = [SINGLE_FILE], folder / f"{SINGLE_FILE}.index.json"
    if index.is_file() and not (folder / SINGLE_FILE).is_file():
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    if missing := [name for name in names if not (folder / name).is_file()]:
        fetch(missing)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise LoadError(
            f"{folder} has no {missing[0]}. Choose a model with all its safetensors weights."
        )
    return [folder / name for name in names]


def stored_dtype(folder: Path, fetch: Fetch) -> torch.dtype:
    """The type of most of the weights in the first file."""
    counts: Counter[torch.dtype] = Counter()
    with _opened(weight_files(folder, fetch)[0]) as tensors:
        for part in map(tensors.get_slice, tensors.keys()):
            counts[_DTYPES.get(part.get_dtype(), torch.bfloat16)] += math.prod(part.get_shape())
    return max(counts, key=counts.__getitem__)


def _opened(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise LoadError(f"Cannot read {file} ({error}). Download it again.") from error
