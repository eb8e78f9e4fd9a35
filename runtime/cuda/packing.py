"""A batch as one array of int32, so that it reaches the GPU in one copy.

Where each part lies depends only on the `Shape`, so a graph can be captured over a fixed buffer.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from runtime.batch import EXTENT_COLUMNS, LIMITS, Batch
from runtime.cuda.tiles import Tiling

ALIGNMENT = 4  # elements; Triton compiles a kernel again for a pointer that is not on 16 bytes
TILE_COLUMNS = 7  # `Tiling`'s, with the starts of the span's two tables in place of the span


class Shape(NamedTuple):
    """What a pass has room for."""

    rows: int
    outputs: int
    parts: int
    tables: int  # 1 + the model's window pages


class Sections(NamedTuple):
    tokens: Any
    positions: Any
    slots: Any
    outputs: Any
    spans: Any
    extents: Any
    first_parts: Any
    work: Any  # see `attention.attend`


def sections(packed: Any, shape: Shape) -> Sections:
    """Views of an array or a tensor."""
    sizes = _sizes(shape)
    *starts, end = _starts(sizes)
    fixed = (packed[start : start + size] for start, size in zip(starts, sizes, strict=True))
    views = Sections._make([*fixed, packed[end:]])
    return views._replace(
        slots=views.slots.reshape(shape.tables, -1),
        extents=views.extents.reshape(-1, EXTENT_COLUMNS),
    )


def blank(shape: Shape, work: int = 1) -> np.ndarray:
    """All padding: rows with token 0 at position 0, which store nothing and are in no tile."""
    packed = np.zeros(_starts(_sizes(shape))[-1] + work, np.int32)
    own = sections(packed, shape)
    own.slots[:] = own.spans[:] = -1
    return packed


def pack(batch: Batch, tiling: Tiling, shape: Shape) -> np.ndarray:
    rows, tables_start = len(batch.tokens), 1 + len(tiling.tiles) * TILE_COLUMNS
    windows_start = tables_start + batch.page_tables.size
    packed = blank(shape, windows_start + batch.window_tables.size)
    own = sections(packed, shape)
    own.tokens[:rows], own.positions[:rows] = batch.tokens, batch.positions
    own.slots[:, :rows], own.outputs[: len(batch.outputs)] = batch.slots, batch.outputs
    own.spans[:rows], own.extents[: len(batch.extents)] = batch.spans, batch.extents
    own.first_parts[1 : rows + 1] = tiling.parts
    own.first_parts[:] = own.first_parts.cumsum()
    own.work[0] = len(tiling.tiles)
    tiles, spans = own.work[1:tables_start].reshape(-1, TILE_COLUMNS), tiling.tiles[:, 5]
    tiles[:, :5] = tiling.tiles[:, :5]
    tiles[:, 5] = tables_start + spans * batch.page_tables.shape[1]
    # A window table is given as if it began at the sequence's first page.
    _, length, width = batch.window_tables.shape
    tiles[:, 6] = windows_start + (spans * length - batch.first_windows[spans]) * width
    own.work[tables_start:windows_start] = batch.page_tables.ravel()
    own.work[windows_start:] = batch.window_tables.ravel()
    return packed


def _sizes(shape: Shape) -> tuple[int, ...]:
    rows, extents = shape.rows, min(shape.rows, LIMITS["cuda"].sequences) * EXTENT_COLUMNS
    slots = shape.tables * (rows + -rows % ALIGNMENT)
    return rows, rows, slots, shape.outputs, rows, extents, rows + 1


def _starts(sizes: tuple[int, ...]) -> list[int]:
    return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
