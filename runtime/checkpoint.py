"""A checkpoint's tensors, by name."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from runtime.errors import LoadError

Progress = Callable[[float], None]  # called with the share that is done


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

    def __init__(self, folder: Path, progress: Progress) -> None:
        self._progress = progress
        self._unread: dict[str, Path] = {}
        for file in weight_files(folder):
            try:
                with safe_open(file, "pt") as tensors:
                    self._unread |= dict.fromkeys(tensors.keys(), file)
            except (OSError, SafetensorError) as error:
                raise LoadError(f"Cannot read {file} ({error}). Download it again.") from error
        self._count = len(self._unread)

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
        self._progress(1 - len(self._unread) / self._count)
        return tensor

    def unread(self) -> list[str]:
        return [name for name in self._unread if not name.endswith("rotary_emb.inv_freq")]


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if index.is_file():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    raise LoadError(f"{folder} has no model.safetensors. Choose a model with safetensors weights.")
