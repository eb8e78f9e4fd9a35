"""The tensors of a GGUF model, by the names and in the order that its files have."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from runtime.errors import LoadError, refusal
from runtime.weights.files import fetch_missing, map_bytes
from runtime.weights.gguf.blocks import FLOATS, QUANTIZED, layout_of, read_rows
from runtime.weights.gguf.header import Header, TensorInfo
from runtime.weights.gguf.metadata import damaged
from runtime.weights.lazy import Lazy, Run
from runtime.weights.packed import LARGEST_GROUP, Packed
from runtime.weights.source import Fetch, Progress, Shape


class Files:
    def __init__(self, header: Header, folder: Path, progress: Progress = lambda _: None) -> None:
        self._header = header
        self._folder = folder
        self._progress = progress
        self._read_names: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._header.tensors

    def info(self, name: str) -> TensorInfo:
        if name not in self:
            raise damaged(f"it has no tensor {name}")
        return self._header.tensors[name]

    def is_downloaded(self, name: str) -> bool:
        info = self.info(name)
        file = self._folder / info.file
        return file.is_file() and file.stat().st_size >= _end(info)

    def download(self, fetch: Fetch) -> None:
        if missing := fetch_missing(self._folder, self._header.files, fetch):
            raise LoadError(
                f"{self._folder} has no {missing[0]}. Download every part of the model."
            )
        sizes = {name: (self._folder / name).stat().st_size for name in self._header.files}
        for name, info in self._header.tensors.items():
            if _end(info) > sizes[info.file]:
                raise LoadError(
                    f"{self._folder / info.file} is truncated: it ends before tensor {name!r:.80} "
                    "does. Download it again."
                )

    def unread(self) -> list[str]:
        return [name for name in self._header.tensors if name not in self._read_names]

    def rows(self, name: str, row_shape: Shape) -> Lazy:
        """Its leading axes are flattened. With no `row_shape`, each element is a row."""
        info = self.info(name)
        if info.type not in FLOATS and (info.type not in QUANTIZED or not row_shape):
            raise refusal(f"its tensor {name} has the type {info.type.name}")
        inputs = math.prod(row_shape)
        if row_shape and info.shape[-1:] != row_shape:
            raise damaged(
                f"its tensor {name} is {list(info.shape)}, but should have {inputs} inputs"
            )
        count, row_bytes = math.prod(info.shape) // inputs, info._replace(shape=(inputs,)).nbytes

        def read(rows: Tensor) -> Tensor | Packed:
            values = read_rows(info.type, self._read(name, row_bytes, rows))
            return values.view(-1, *row_shape) if isinstance(values, Tensor) else values

        stored = Lazy((count, *row_shape), read, lambda: [Run(layout_of(info.type), count)])
        if self.has_factors(name):
            return _with_factors(stored, self._factors(name, count))
        return stored

    def has_factors(self, name: str) -> bool:
        """An NVFP4 tensor may have a factor for the whole of it, or for each expert."""
        return self.info(name).type == Type.NVFP4 and _factors_name(name) in self

    def _factors(self, name: str, count: int) -> Lazy:
        """One for each row."""
        factors = self.rows(_factors_name(name), ())
        if factors.shape[0] not in (1, math.prod(self.info(name).shape[:-2])):
            raise damaged(f"its tensor {_factors_name(name)} does not fit {name}")
        rows_each = count // factors.shape[0]
        return Lazy((count,), lambda rows: factors[rows // rows_each].float())

    def _read(self, name: str, row_bytes: int, rows: Tensor) -> Tensor:
        """A copy of these rows, as uint8 [rows, bytes]."""
        info = self._header.tensors[name]
        if name not in self._read_names:
            self._read_names.add(name)
            self._progress(len(self._read_names) / len(self._header.tensors))
        data = map_bytes(self._folder / info.file, info.offset, info.nbytes)
        return torch.frombuffer(data, dtype=torch.uint8).view(-1, row_bytes).index_select(0, rows)


def _with_factors(stored: Lazy, factors: Lazy) -> Lazy:
    count, inputs = stored.shape
    plain, _ = QUANTIZED[Type.NVFP4]
    layout = replace(plain, block=LARGEST_GROUP, factor_type=torch.float32)

    def read(rows: Tensor) -> Packed:
        packed = stored.packed(rows)
        by_block = factors[rows][:, None].repeat(1, math.ceil(inputs / layout.block))
        return Packed(layout, packed.codes, packed.fields | {"factors": by_block})

    return Lazy(stored.shape, read, lambda: [Run(layout, count)])


def _factors_name(name: str) -> str:
    return name.removesuffix(".weight") + ".scale"


def _end(info: TensorInfo) -> int:
    return info.offset + info.nbytes
