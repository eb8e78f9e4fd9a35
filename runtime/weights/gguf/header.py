"""What a GGUF file says before its weights. It needs no torch, so both processes can read it."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, Keys

from runtime.errors import LoadError
from runtime.weights.gguf.cursor import Cursor, FormatError, Stream, damaged

VERSIONS = (2, 3)  # They differ only in that version 3 may be big-endian.
MAX_ENTRIES = 100_000  # of metadata, and of tensors
MAX_DIMENSIONS = 4
CHUNK_BYTES = 1 << 20
SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")

Opener = Callable[[Path], AbstractContextManager[Stream]]


class TensorInfo(NamedTuple):
    file: str  # within the model's folder
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, so the inputs are last
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


@dataclass(frozen=True)
class Header:
    """Of all the parts of a split file together."""

    files: tuple[str, ...]
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def without_vocabulary(self) -> "Header":
        """For the engine, which has no use for these megabytes."""
        metadata = {
            key: value
            for key, value in self.metadata.items()
            if not (key.startswith("tokenizer.") and isinstance(value, list))
        }
        return replace(self, metadata=metadata)


@contextmanager
def open_local(file: Path) -> Iterator[Stream]:
    with file.open("rb") as opened:
        yield Stream(file.stat().st_size, iter(partial(opened.read, CHUNK_BYTES), b""))


def read_header(file: Path, open_file: Opener = open_local) -> Header:
    """`file` may be any part of a split file. Raises `LoadError`."""
    names = _part_names(file.name)
    parts = [_read_part(file.with_name(name), open_file) for name in names]
    metadata = parts[0].metadata
    tensors = {name: info for part in parts for name, info in part.tensors.items()}
    # A file that was merged from parts keeps their keys, with a count of zero.
    if (count := metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) or len(names)) != len(names):
        raise LoadError(
            f"{file.name!r} is one of {count!r:.20} parts, which its name does not say. "
            "Give the parts their first names back, such as NAME-00001-of-00002.gguf."
        )
    if metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, len(tensors)) != len(tensors):
        raise LoadError(f"The parts of {file.name!r} do not belong together. Download them again.")
    return Header(names, metadata, tensors)


def _part_names(name: str) -> tuple[str, ...]:
    if not (split := SPLIT_SUFFIX.search(name)) or not (count := int(split[1])):
        return (name,)
    return tuple(SPLIT_SUFFIX.sub(f"-{n + 1:05}-of-{count:05}", name) for n in range(count))


def _read_part(file: Path, open_file: Opener) -> Header:
    try:
        with open_file(file) as stream:
            return _parse(file.name, stream)
    except FormatError as error:
        raise LoadError(f"{file.name!r} {error}") from None
    except FileNotFoundError:
        raise LoadError(f"{file.name!r} is missing. A split model needs all its parts.") from None
    except OSError as error:
        raise LoadError(f"Cannot read {file.name!r}: {error.strerror}.") from error


def _parse(file: str, stream: Stream) -> Header:
    cursor = Cursor(stream)
    _check_magic(cursor.peek(64))
    _, version = cursor.unpack("4sI")
    _check_version(version)
    tensor_count, key_count = cursor.unpack("QQ")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise damaged(f"it claims {tensor_count:,} tensors and {key_count:,} metadata keys")
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    listed = dict(_read_tensor_info(cursor, file) for _ in range(tensor_count))
    if (len(metadata), len(listed)) != (key_count, tensor_count):
        raise damaged("a name occurs twice in its header")
    alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged("its alignment is not a power of two")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {
        name: info._replace(offset=data_start + info.offset) for name, info in listed.items()
    }
    _check_extents(tensors, alignment, stream.size)
    return Header((file,), metadata, tensors)


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise FormatError("is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise FormatError("is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if start.lstrip().startswith(b"<"):
        raise FormatError("is a web page, not the model. Check the address that it came from.")
    raise FormatError(f"is not a GGUF file: it starts with {start[:8]!r}.")


def _check_version(version: int) -> None:
    if version in VERSIONS:
        return
    if int.from_bytes(version.to_bytes(4, "little"), "big") in VERSIONS:
        raise FormatError("is big-endian. Choose a little-endian file.")
    raise FormatError(f"is GGUF version {version}, and Reins reads versions 2 and 3.")


def _read_tensor_info(cursor: Cursor, file: str) -> tuple[str, TensorInfo]:
    """Its offset is still from the start of the data."""
    name = cursor.string()
    (rank,) = cursor.unpack("I")
    if rank > MAX_DIMENSIONS:
        raise damaged(f"the tensor {name!r:.80} claims {rank:,} dimensions")
    shape = cursor.unpack(f"{rank}Q")[::-1]
    kind, offset = cursor.unpack("IQ")
    if kind not in GGML_QUANT_SIZES:
        raise FormatError(
            f"holds {name!r:.80} in the unknown tensor type {kind}. Choose another quantisation."
        )
    block_weights, _ = GGML_QUANT_SIZES[kind]
    if (shape[-1] if shape else 1) % block_weights:
        raise damaged(f"the rows of {name!r:.80} are not whole blocks")
    return name, TensorInfo(file, GGMLQuantizationType(kind), shape, offset)


def _check_extents(tensors: dict[str, TensorInfo], alignment: int, size: int) -> None:
    end = 0
    for name, info in sorted(tensors.items(), key=lambda item: item[1].offset):
        if info.offset < end or info.offset % alignment:
            raise damaged(f"the tensor {name!r:.80} overlaps another or is misaligned")
        end = info.offset + info.nbytes
    if end > size:
        raise FormatError(
            f"is truncated: it has {size:,} bytes, and its tensors need {end:,}. Download it again."
        )
