"""What a GGUF file says before its weights. It needs no torch, so both processes can read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType, GGUFReader


class TensorInfo(NamedTuple):
    file: str  # within the model's folder
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, so the inputs are last
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    """Of all the parts of a split file together."""

    files: tuple[str, ...]
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(file: Path) -> Header:
    reader = GGUFReader(file)
    tensors = {
        each.name: TensorInfo(
            file.name, each.tensor_type, tuple(map(int, each.shape[::-1])), each.data_offset
        )
        for each in reader.tensors
    }
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    return Header((file.name,), metadata, tensors)
