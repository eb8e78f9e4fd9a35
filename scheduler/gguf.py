"""The HTTP process's way to a GGUF's header.

Importing it takes over half a second, for the `gguf` package, so other checkpoints never do.
"""

from runtime.errors import LoadError
from runtime.weights.gguf.cursor import MAX_HEADER_BYTES, Stream
from runtime.weights.gguf.header import SPLIT_SUFFIX, Header, open_local, read_header

__all__ = [
    "MAX_HEADER_BYTES",
    "SPLIT_SUFFIX",
    "Header",
    "LoadError",
    "Stream",
    "open_local",
    "read_header",
]
