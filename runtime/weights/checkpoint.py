"""A checkpoint's tensors, by name."""

import json
import math
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runtime.errors import LoadError
from runtime.weights.names import canonical, is_unused
from runtime.weights.quantized import MXFP4_BLOCK, expand_fp8, expand_mxfp4
from runtime.weights.source import MAPPED_BYTES, Fetch, Progress, Shape, Weights, no_fetch

SINGLE_FILE = "model.safetensors"
_DTYPES = {"F32": torch.float32, "F16": torch.float16}


class _Entry(NamedTuple):
    file: Path
    name: str  # as the file spells it
    shape: Shape


class StoredWeights(Weights):
    format = "safetensors"

    def __init__(
        self,
        folder: Path,
        progress: Progress = lambda _: None,
        fetch: Fetch = no_fetch,
        fp8_block: tuple[int, int] | None = None,
    ) -> None:
        self._folder = folder
        self._progress = progress
        self._fetch = fetch
        self._fp8_block = fp8_block
        self._asked: set[str] = set()
        self._open: dict[Path, Any] = {}
        self._mapped = 0

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        """Listed on first use, so that a model which cannot be served is not downloaded."""
        entries = {}
        for file in weight_files(self._folder, self._fetch):
            with _opened(file) as tensors:
                for name in filter(lambda name: not is_unused(name), tensors.keys()):
                    shape = tuple(tensors.get_slice(name).get_shape())
                    entries[canonical(name)] = _Entry(file, name, shape)
        return entries

    def shape(self, name: str) -> Shape | None:
        is_listed = "_entries" in vars(self)
        return self._entries[name].shape if is_listed and name in self._entries else None

    def download(self) -> None:
        _ = self._entries

    def read(self, name: str, shape: Shape, axes: int, transposed: bool, rows: Tensor) -> Tensor:
        if self._mapped > MAPPED_BYTES:
            self._open, self._mapped = {}, 0
            self._progress(len(self._asked) / len(self._entries))
        index = (rows,) if axes == 1 else (rows // shape[1], rows % shape[1])
        values = self._expanded(name, shape, transposed, index)
        self._mapped += values.nbytes
        return values

    def finish(self) -> list[str]:
        self._open = {}
        self._progress(1)
        return [name for name in self._entries if name not in self._asked]

    def _expanded(
        self, name: str, shape: Shape, transposed: bool, index: tuple[Tensor, ...]
    ) -> Tensor:
        if f"{name}_blocks" in self._entries:
            groups = (*shape[:-1], shape[-1] // MXFP4_BLOCK)
            blocks = self._tensor(f"{name}_blocks", (*groups, MXFP4_BLOCK // 2))
            return expand_mxfp4(blocks, self._tensor(f"{name}_scales", groups), index)
        tensor = self._tensor(name, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
        tensor = tensor.mT if transposed else tensor
        if tensor.is_floating_point() and tensor.itemsize > 1:
            return tensor[index] if len(index) > 1 else tensor.index_select(0, index[0])
        # Both names stand for a factor, despite the `inv`.
        scale_name = f"{name}_scale_inv" if self.shape(f"{name}_scale") is None else f"{name}_scale"
        if not tensor.is_floating_point() or scale_name not in self._entries:
            raise LoadError(
                f"Tensor {name} is {tensor.dtype}, and the checkpoint has no scales for it. "
                "Check that the files belong together."
            )
        scales = self._tensor(scale_name, self._entries[scale_name].shape)
        scales, block = scales.mT if transposed else scales, self._fp8_block
        counts = [
            math.ceil(size / n) for size, n in zip(shape[-2:], block or shape[-2:], strict=True)
        ]
        if not scales.is_floating_point() or scales.numel() != math.prod([*shape[:-2], *counts]):
            raise LoadError(f"Tensor {scale_name} does not fit config.json's weight_block_size.")
        return expand_fp8(tensor, scales, block, index)

    def _tensor(self, name: str, shape: Shape) -> Tensor:
        """A view of the mapped file. Only the rows that are indexed become resident."""
        if not (entry := self._entries.get(name)):
            raise LoadError(f"The checkpoint has no tensor {name}. Check that it is complete.")
        if entry.shape != shape:
            raise LoadError(
                f"Tensor {entry.name} is {list(entry.shape)}, but config.json describes "
                f"{list(shape)}. Check that the files belong together."
            )
        self._asked.add(name)
        if entry.file not in self._open:
            self._open[entry.file] = _opened(entry.file)
        tensor: Tensor = self._open[entry.file].get_tensor(entry.name)
        return tensor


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
