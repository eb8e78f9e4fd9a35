"""A checkpoint's files, and the tensors in safetensors. Each is mapped only while it is read."""

import json
import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runtime.errors import LoadError
from runtime.weights.source import Fetch, Shape

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Entry(NamedTuple):
    """A tensor, as its file's header describes it."""

    file: Path
    name: str  # as the file spells it
    type_name: str
    shape: Shape
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in _DTYPES:
            raise LoadError(f"Tensor {self.name} is {self.type_name}, which Reins cannot read.")
        return _DTYPES[self.type_name]

    def mapped(self) -> Tensor:
        data = map_bytes(self.file, self.offset, math.prod(self.shape) * self.dtype.itemsize)
        return torch.frombuffer(data, dtype=self.dtype).view(self.shape)

    def with_shape(self, shape: Shape) -> "Entry":
        if self.shape != shape:
            raise self.misfit(f"config.json describes {list(shape)}")
        return self

    def with_type(self, *dtypes: torch.dtype) -> "Entry":
        if _DTYPES.get(self.type_name) not in dtypes:
            names = [name for name, dtype in _DTYPES.items() if dtype in dtypes]
            raise self.misfit(f"it should be {' or '.join(names)}")
        return self

    def misfit(self, reason: str) -> LoadError:
        return LoadError(
            f"Tensor {self.name} is {self.type_name} {list(self.shape)}, but {reason}. "
            "Check that the files belong together."
        )


def missing_files(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]


def fetch_missing(folder: Path, names: Sequence[str], fetch: Fetch) -> list[str]:
    """Returns those that are still missing afterwards."""
    if missing := missing_files(folder, names):
        fetch(missing)
    return missing_files(folder, names)


def map_bytes(file: Path, offset: int, size: int) -> memoryview:
    """Only the pages that are touched become resident, and only while this view lives."""
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    try:
        with file.open("rb") as stream:
            data = mmap.mmap(
                stream.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=offset - skipped
            )
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {file} ({error}). Download it again.") from error
    return memoryview(data)[skipped:]


def read_header(file: Path) -> list[Entry]:
    try:
        # The library checks the header against the file's size, but does not give the offsets.
        with safe_open(file, "pt"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
    except (OSError, SafetensorError) as error:
        raise LoadError(f"Cannot read {file} ({error}). Download it again.") from error
    header.pop("__metadata__", None)
    return [
        Entry(file, name, each["dtype"], tuple(each["shape"]), start + each["data_offsets"][0])
        for name, each in header.items()
    ]


def find_entry(entries: Mapping[str, Entry], name: str) -> Entry:
    if name not in entries:
        raise LoadError(f"The checkpoint has no tensor {name}. Check that it is complete.")
    return entries[name]


def take_rows(tensor: Tensor, rows: Tensor, axes: int = 1) -> Tensor:
    """A copy of some rows. The first one or two axes together number them."""
    # torch cannot index every 8-bit float type.
    data = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    if axes == 1 or data.is_contiguous():
        return data.flatten(0, axes - 1).index_select(0, rows).view(tensor.dtype)
    return data[rows // data.shape[1], rows % data.shape[1]].view(tensor.dtype)
