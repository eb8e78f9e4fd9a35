"""What one forward pass is asked to compute."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

PAGE_SIZE = 32
# A recurrent state cannot forget a token. So it may stay this many tokens behind its sequence,
# whose inputs wait in a ring, and a later pass replays those that were kept.
MOST_REVOCABLE = 12


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Limits(NamedTuple):
    """The most that one pass takes."""

    rows: int
    outputs: int  # rows with logits, each as large as the vocabulary
    sequences: int


LIMITS = {"cpu": Limits(384, 384, 128), "cuda": Limits(4096, 512, 256)}


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # position of the first token; everything before it is in the pages already
    pages: Sequence[int]
    outputs: int  # how many of the last tokens need logits
    state: int = 0  # the slot of the sequence's recurrent state, if the model has one
    replayed: int = 0  # how many tokens before `start` that state has yet to take in
    revocable: int = 0  # how many of the last tokens it must still leave out after this pass
    window_pages: np.ndarray = np.empty((0, 0), np.int64)  # a row for each of some `pages`
    first_window: int = 0  # the index of the first of those; see `paging`


# The columns of `Batch.extents`.
EXTENT_COLUMNS = 5
FIRST_ROW, ROW_COUNT, STATE, REPLAYED, REVOCABLE = range(EXTENT_COLUMNS)


class Batch(NamedTuple):
    """Spans laid end to end, one row a token."""

    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    spans: np.ndarray  # [rows], the span that each row belongs to
    # Where a row's key and value go, as page * PAGE_SIZE + offset.
    slots: np.ndarray  # [1 + window pages, rows]
    page_tables: np.ndarray  # [spans, most pages]
    window_tables: np.ndarray  # [spans, most pages in a window, window pages]
    first_windows: np.ndarray  # [spans], the page that a window table starts at
    outputs: np.ndarray  # the rows that need logits, in the order of the spans as given
    extents: np.ndarray  # [spans, EXTENT_COLUMNS]

    def rows_by_span(self) -> Iterator[tuple[int, slice]]:
        """In the order of the rows."""
        for span in self.extents[:, FIRST_ROW].argsort().tolist():
            first, count = self.extents[span, [FIRST_ROW, ROW_COUNT]].tolist()
            yield span, slice(first, first + count)


def flatten(spans: Sequence[Span]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    owners: list[int] = []
    ends = [0] * len(spans)
    page_tables = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int64)
    for table, span in zip(page_tables, spans, strict=True):
        table[: len(span.pages)] = span.pages
    window_tables = _window_tables(spans)
    first_windows = np.array([span.first_window for span in spans])
    # Sorting by pages makes neighbours of the spans that share a prefix, so it is read once.
    for index, span in sorted(enumerate(spans), key=lambda item: page_tables[item[0]].tobytes()):
        tokens += span.tokens
        positions += range(span.start, span.start + len(span.tokens))
        owners += [index] * len(span.tokens)
        ends[index] = len(tokens)
    outputs = [
        row for s, end in zip(spans, ends, strict=True) for row in range(end - s.outputs, end)
    ]
    at, owner = np.array(positions), np.array(owners)
    slots = np.empty((1 + window_tables.shape[2], len(at)), np.int64)
    slots[0] = page_tables[owner, at // PAGE_SIZE]
    if window_tables.size:
        slots[1:] = window_tables[owner, at // PAGE_SIZE - first_windows[owner]].T
    extents = [
        (end - len(s.tokens), len(s.tokens), s.state, s.replayed, s.revocable)
        for s, end in zip(spans, ends, strict=True)
    ]
    return Batch(
        tokens=np.array(tokens),
        positions=at,
        spans=owner,
        slots=slots * PAGE_SIZE + at % PAGE_SIZE,
        page_tables=page_tables,
        window_tables=window_tables,
        first_windows=first_windows,
        outputs=np.array(outputs, np.int64),
        extents=np.array(extents),
    )


def _window_tables(spans: Sequence[Span]) -> np.ndarray:
    longest = max(len(span.window_pages) for span in spans)
    tables = np.zeros((len(spans), longest, spans[0].window_pages.shape[1]), np.int64)
    if tables.size:
        for table, span in zip(tables, spans, strict=True):
            table[: len(span.window_pages)] = span.window_pages
    return tables
