"""Cuts a batch's attention into tiles: some neighbouring rows, and a run of keys that all of them
keep in the same pages. So a prefix that several sequences share is read once for all of them.

A row whose keys lie in several tiles has a part from each, and these are combined afterwards.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from runtime.batch import PAGE_SIZE, Batch

SHORTEST_PART = 128  # keys; fewer are cheaper to read again than to combine
SAME_SEQUENCE = 1 << 30


class Tiling(NamedTuple):
    """A tile reads through the tables of its earliest row's span, whose window is the oldest."""

    tiles: np.ndarray  # [tiles, 6]: first row, rows, first key, end key, part, span; longest first
    parts: np.ndarray  # [rows]


def cut(batch: Batch, height: int, wanted: int) -> Tiling:
    """Tiles of up to `height` rows. Long ones are split until there are nearly `wanted`."""
    return Tiling(*_cut(batch.positions, batch.spans, batch.page_tables, height, wanted))


@njit(cache=True)
def _cut(
    positions: np.ndarray, spans: np.ndarray, tables: np.ndarray, height: int, wanted: int
) -> tuple[np.ndarray, np.ndarray]:
    runs = _runs(positions, _shared_keys(positions, spans, tables), height)
    size = max(SHORTEST_PART, sum([end - begin for _, _, begin, end in runs]) // wanted)
    tiles = np.empty((len(runs) + 2 * wanted, 6), np.int32)
    count, parts = 0, np.zeros(len(spans), np.int32)
    for first, last, begin, end in runs:
        pieces = max(1, (end - begin) // size)  # one tile too many would need a wave of its own
        step = -(-(end - begin) // (pieces * SHORTEST_PART)) * SHORTEST_PART
        span = spans[first + positions[first:last].argmin()]
        for key in range(begin, end, step):
            stop = min(key + step, end)
            tiles[count] = first, last - first, key, stop, np.int64(parts[first]), span
            parts[first:last] += 1
            count += 1
    return tiles[np.argsort(tiles[:count, 2] - tiles[:count, 3])], parts


@njit(cache=True)
def _shared_keys(positions: np.ndarray, spans: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """For each row, how many keys it has in the same pages as the row before it."""
    shared = np.full(len(spans), SAME_SEQUENCE)
    for row in range(1, len(spans)):
        if spans[row] != spans[row - 1]:
            own, other = tables[spans[row]], tables[spans[row - 1]]
            pages, most = 0, min(positions[row], positions[row - 1]) // PAGE_SIZE
            while pages < most and own[pages] == other[pages]:
                pages += 1
            shared[row] = pages * PAGE_SIZE
    return shared


@njit(cache=True)
def _runs(
    positions: np.ndarray, shared: np.ndarray, height: int
) -> list[tuple[int, int, int, int]]:
    """(first row, end row, first key, end key), down the tree of what the rows share."""
    groups, first = [], 0
    for row in range(1, len(shared) + 1):
        if row == len(shared) or row - first == height or shared[row] < SHORTEST_PART:
            groups.append((first, row, 0))
            first = row
    runs = []
    while groups:
        first, last, begin = groups.pop()
        common = shared[first + 1 : last].min() if last - first > 1 else SAME_SEQUENCE
        if common == SAME_SEQUENCE:
            runs.append((first, last, begin, positions[last - 1] + 1))
            continue
        if common - begin >= SHORTEST_PART:
            runs.append((first, last, begin, common))
            begin = common
        for row in range(first + 1, last + 1):
            if row == last or shared[row] == common:
                groups.append((first, row, begin))
                first = row
    return runs
