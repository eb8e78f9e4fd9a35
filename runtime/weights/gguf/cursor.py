"""Reads GGUF's numbers, strings and arrays in order, and trusts no length or count.

`gguf.GGUFReader` makes several NumPy views for each token, which takes many seconds on a large
vocabulary. It also needs the whole file on disk.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from gguf import GGUFValueType

# The largest vocabularies take 16 MB, and have 1.3 million tokens, scores, types and merges.
MAX_HEADER_BYTES = 128 << 20
MAX_ITEMS = 4_000_000
_LENGTH = struct.Struct("<Q")
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class Stream(NamedTuple):
    """A file from its start, on disk or on the hub."""

    size: int
    chunks: Iterator[bytes]


class FormatError(Exception):
    """The message completes a sentence that begins with the file's name."""


def damaged(detail: str) -> FormatError:
    return FormatError(f"is damaged: {detail}. Download it again.")


class Cursor:
    def __init__(self, stream: Stream) -> None:
        self.position = 0
        self._stream = stream
        self._buffer = bytearray()
        self._items = 0

    def peek(self, count: int) -> bytes:
        """Fewer bytes if the file ends first."""
        end = min(self.position + count, self._stream.size)
        self._fill(end)
        return bytes(self._buffer[self.position : end])

    def unpack(self, codes: str) -> tuple[Any, ...]:
        layout = struct.Struct("<" + codes)
        self._fill(self.position + layout.size)
        values = layout.unpack_from(self._buffer, self.position)
        self.position += layout.size
        return values

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self) -> Any:
        """A value with its type before it."""
        (kind,) = self.unpack("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        kind, count = self.unpack("IQ")
        self._items += count
        if self._items > MAX_ITEMS:
            raise damaged(f"its metadata claims an array of {count:,} items")
        return self._values(kind, count)

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in _STRUCT_CODES:
            raise damaged(f"its metadata has a value of the unknown type {kind}")
        return list(self.unpack(f"{count}{_STRUCT_CODES[kind]}"))

    def _strings(self, count: int) -> list[str]:
        """Nearly all of a header's time is spent in this loop, so it avoids method calls."""
        buffer, end, strings = self._buffer, self.position, []
        for _ in range(count):
            start = end + _LENGTH.size
            if start > len(buffer):
                self._fill(start)
            end = start + _LENGTH.unpack_from(buffer, end)[0]
            if end > len(buffer):
                self._fill(end)
            strings.append(buffer[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _fill(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        while len(self._buffer) < end:
            if not (chunk := next(self._stream.chunks, None)):
                raise FormatError("is truncated: it ends within its header. Download it again.")
            self._buffer += chunk
