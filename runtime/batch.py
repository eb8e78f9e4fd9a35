"""What one forward pass is asked to compute."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

PAGE_SIZE = 32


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
    state: Any = None  # a recurrent model's `State` for the sequence, which the pass advances


class Batch(NamedTuple):
    """Spans laid end to end, one row a token."""

    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    spans: np.ndarray  # [rows], the span that each row belongs to
    slots: np.ndarray  # [rows], page * PAGE_SIZE + offset, where the row's key and value go
    page_tables: np.ndarray  # [spans, most pages]
    outputs: np.ndarray  # the rows that need logits, in the order of the spans as given

    def rows_by_span(self) -> Iterator[tuple[int, slice]]:
        edges = [0, *(np.flatnonzero(np.diff(self.spans)) + 1).tolist(), len(self.spans)]
        return ((int(self.spans[start]), slice(start, end)) for start, end in pairwise(edges))


def flatten(spans: Sequence[Span]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    owners: list[int] = []
    ends = [0] * len(spans)
    page_tables = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int64)
    for table, span in zip(page_tables, spans, strict=True):
        table[: len(span.pages)] = span.pages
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
    slots = page_tables[owner, at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
    return Batch(np.array(tokens), at, owner, slots, page_tables, np.array(outputs, np.int64))
