"""Where each layer's keys and values lie in the pages of the cache.

Every PAGE_SIZE tokens have one page, which lasts as long as they are cached. Layers with a sliding
window lie in further *window pages*, which can go once the window has passed. All pages have one
size, so that one pool serves many short sequences as well as it does a few long ones.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from runtime.batch import PAGE_SIZE, Span, pages_for
from runtime.geometry import Heads

MOST_WINDOW_PAGES = 12  # roughly; each one lengthens the tables that every step builds
ROLLBACK = PAGE_SIZE  # tokens that a sequence keeps from before its window
SMALLEST_CHUNK = 8 * PAGE_SIZE  # tokens of a prompt for which it is sure to have window pages


class Sliding(NamedTuple):
    """What the scheduler needs to know of a model's sliding windows."""

    window: int = 0  # the longest, in tokens
    pages: int = 0  # window pages for every PAGE_SIZE tokens; 0 if there are none to free

    def first_seen(self, position: int) -> int:
        """The index of the earliest page that the token at this position attends to."""
        return max(position + 1 - self.window, 0) // PAGE_SIZE

    def last_whole(self, limit: int, has_window: Callable[[int], bool]) -> int:
        """The furthest position up to `limit` for which every page in view has its window pages."""
        position, index = limit, pages_for(limit) - 1
        while self.pages and index >= self.first_seen(position):
            if not has_window(index):
                position = index * PAGE_SIZE
            index -= 1
        return position

    @property
    def reach(self) -> int:
        """The number of consecutive pages for which a running sequence is sure of window pages."""
        return pages_for(ROLLBACK + self.window + SMALLEST_CHUNK) + 1

    def pages_to_run(self, tokens: int) -> int:
        """How many pages of both kinds a sequence of this length needs."""
        return pages_for(tokens) + self.pages * min(pages_for(tokens), self.reach)

    def longest_within(self, pages: int) -> int:
        """The inverse of `pages_to_run`."""
        return max(pages // (1 + self.pages), pages - self.pages * self.reach) * PAGE_SIZE

    def spread(self, span: Span) -> Span:
        """For passes that run without the scheduler: page p is followed by its window pages."""
        ids = np.array(span.pages)[:, None] * (1 + self.pages) + np.arange(1 + self.pages)
        return span._replace(pages=ids[:, 0].tolist(), window_pages=ids[:, 1:])


class Place(NamedTuple):
    table: int  # 0 for the lasting page, and n for the nth window page
    start: int  # in elements


class PageLayout:
    def __init__(self, attention: Sequence[Heads], size: Callable[[Heads], int]) -> None:
        """`size` gives the elements that a layer takes of a page."""
        owners = list(dict.fromkeys(heads.borrows or heads for heads in attention))
        lasting = [heads for heads in owners if not heads.window]
        windowed = [heads for heads in owners if heads.window]
        room = max(
            sum(map(size, lasting)),
            sum(map(size, windowed)) // MOST_WINDOW_PAGES,
            *map(size, owners),
        )
        self._places: dict[Heads, Place] = {}
        filled = [0]
        for heads in lasting + windowed:
            if filled[-1] + size(heads) > room:
                filled.append(0)
            self._places[heads] = Place(len(filled) - 1, filled[-1])
            filled[-1] += size(heads)
        self.elements = max(filled)  # of a page
        self.sliding = Sliding(max(heads.window or 0 for heads in attention), len(filled) - 1)

    def __getitem__(self, heads: Heads) -> Place:
        return self._places[heads.borrows or heads]
