"""A safetensors checkpoint's tensors, by name."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.errors import LoadError, refusal
from runtime.weights.files import (
    Entry,
    fetch_missing,
    find_entry,
    missing_files,
    read_header,
    take_rows,
)
from runtime.weights.names import canonical, is_unused
from runtime.weights.packed import Layout, Packed
from runtime.weights.quantized.groups import fitted
from runtime.weights.quantized.matrix import StoredMatrix
from runtime.weights.quantized.methods import read_quantization
from runtime.weights.quantized.readers import Parts, find_codes, looks_transposed, open_matrix
from runtime.weights.source import Fetch, Progress, Shape, Weights, no_fetch

SINGLE_FILE = "model.safetensors"
_DTYPES = {"F32": torch.float32, "F16": torch.float16}


class StoredWeights(Weights):
    def __init__(
        self,
        folder: Path,
        progress: Progress = lambda _: None,
        fetch: Fetch = no_fetch,
        config: Any = None,
    ) -> None:
        """Refuses a `config` whose quantisation cannot be read."""
        self._folder = folder
        self._progress = progress
        self._fetch = fetch
        self._quantization = read_quantization(config, folder)
        self.format = self._quantization.name or "safetensors"
        self._entries: dict[str, Entry] = {}  # empty until all the files are there
        self._opened: dict[tuple[str, Shape, bool], tuple[StoredMatrix | None, set[str]]] = {}
        self._asked: set[str] = set()
        self._percent = 0
        if not missing_files(folder, _file_names(folder)):
            self.download()

    def download(self) -> None:
        if self._entries:
            return
        files = weight_files(self._folder, self._fetch)
        used = [each for file in files for each in read_header(file) if not is_unused(each.name)]
        if scaled := [each.name for each in used if each.name.endswith("pre_quant_scale")]:
            raise refusal(f"it scales its inputs by {scaled[0]}, which Reins does not apply")
        self._entries = {canonical(entry.name): entry for entry in used}

    def shape(self, name: str) -> Shape | None:
        """That of its codes, if it is quantised."""
        found = find_codes(self._entries, name)
        return found[1].shape if found else None

    def layout(self, name: str, shape: Shape) -> Layout | None:
        if not self._entries:
            return self._quantization.estimate(name, shape)
        matrix, _ = self._open(name, shape, looks_transposed(self._entries, name, shape))
        return fitted(matrix.layout, shape[-1]) if matrix else None

    def read(
        self, name: str, shape: Shape, axes: int, transposed: bool, rows: Tensor
    ) -> Tensor | Packed:
        self.download()
        matrix, names = self._open(name, shape, transposed)
        self._note_asked(names or {name})
        if matrix:
            return matrix.read(rows)
        entry = find_entry(self._entries, name)
        if transposed:
            entry.with_shape((*shape[:-2], shape[-1], shape[-2]))
            return take_rows(entry.mapped().mT, rows, axes)
        return take_rows(entry.with_shape(shape).mapped(), rows, axes)

    def finish(self) -> list[str]:
        self._opened = {}
        self._progress(1)
        unasked = (name for name in self._entries if name not in self._asked)
        return [name for name in unasked if not self._is_blank_bias(name)]

    def _open(
        self, name: str, shape: Shape, transposed: bool
    ) -> tuple[StoredMatrix | None, set[str]]:
        """The matrix if it is quantised, and the names of its tensors."""
        if (key := (name, shape, transposed)) not in self._opened:
            parts = Parts(self._entries, self._quantization, name, shape, transposed)
            self._opened[key] = open_matrix(parts), parts.used
        return self._opened[key]

    def _note_asked(self, names: set[str]) -> None:
        self._asked |= names
        if (percent := 100 * len(self._asked) // max(len(self._entries), 1)) > self._percent:
            self._percent = percent
            self._progress(percent / 100)

    def _is_blank_bias(self, name: str) -> bool:
        """AutoGPTQ gave a bias of zeros to every layer that had none."""
        module, _, kind = name.rpartition(".")
        if kind != "bias" or f"{module}.qweight" not in self._entries:
            return False
        return not self._entries[name].mapped().any()


def weight_files(folder: Path, fetch: Fetch) -> list[Path]:
    names = _file_names(folder)
    if missing := fetch_missing(folder, names, fetch):
        raise LoadError(
            f"{folder} has no {missing[0]}. Choose a model with all its safetensors weights."
        )
    return [folder / name for name in names]


def stored_dtype(folder: Path, fetch: Fetch) -> torch.dtype:
    """The type of most of the weights in the first file."""
    counts: Counter[torch.dtype] = Counter()
    for entry in read_header(weight_files(folder, fetch)[0]):
        counts[_DTYPES.get(entry.type_name, torch.bfloat16)] += math.prod(entry.shape)
    return max(counts, key=counts.__getitem__)


def _file_names(folder: Path) -> list[str]:
    index = folder / f"{SINGLE_FILE}.index.json"
    if not index.is_file() or (folder / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LoadError(f"{index} is damaged. Download it again.") from error
