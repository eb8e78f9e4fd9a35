"""Compiles through Numba's cache, which only saves time and so may be unwritable or damaged."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit

from runtime.cpu import target

log = logging.getLogger("reins")


def digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:12]


def _version() -> int:
    folder = Path(__file__).parent
    files = [
        *sorted(folder.rglob("*.py")),
        folder.parent / "batch.py",
        folder.parent / "geometry.py",
        folder.parent / "int8_cache.py",
        folder.parent / "weights" / "packed.py",
        folder.parent / "weights" / "planes.py",
    ]
    sources = b"".join(file.read_bytes() for file in files)
    features = f"{target.LANES} {target.NATIVE_PAIRS} {target.BYTE_PRODUCTS}"
    return int(digest(sources + features.encode()), 16)


# Numba's cache notices changes to a function's own file and closure, but not to what it calls.
# So each function that is cached must have this in its closure.
VERSION = _version()


def compile_cached(
    compiler: Callable[..., Any], function: Any, signature: Any, name: str, **options: Any
) -> Any:
    """`compiler` is `njit` or `cfunc`."""
    # Each gets an index of its own, since two processes that write to one can mix up its entries.
    function.__qualname__ = f"{name}.{digest(str(signature).encode())}"
    try:
        return compiler(signature, cache=True, **options)(function)
    except Exception as error:  # Reading a damaged pickle may raise anything.
        compiled = compiler(signature, **options)(function)
        _warn_once(type(error).__name__)
    with suppress(Exception):
        # This empties the cache's index, so that the next start writes a sound one.
        njit(cache=True)(function).recompile()
    return compiled


@cache
def _warn_once(fault: str) -> None:
    log.warning("Numba's cache cannot be used (%s), so the kernels compile now.", fault)
