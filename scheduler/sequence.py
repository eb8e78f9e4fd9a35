import time
from array import array
from dataclasses import dataclass, field

import numpy as np

from logits.tokens import Tokens
from runtime.batch import PAGE_SIZE
from scheduler.pages import Block, Bookmark, Page, Window
from scheduler.snapshots import Snapshot
from scheduler.tiers.loading import PrefixLoad
from scheduler.tiers.names import Names


@dataclass(eq=False)
class Sequence:
    """Tokens, and how far the model has got through them. There is no prefill phase and no decode
    phase: `computed` catches up with the tokens, and each time that it does, one more is sampled.
    """

    id: int
    tokens: Tokens
    root: Page  # of its tenant's prefix cache
    uncached: bool = False  # every prompt position needs logits, so none may be skipped
    owner: str = ""  # which API key
    request: int = 0  # the same for all the choices of one HTTP request
    tenant: str = ""
    history: int = 0  # how many of its tokens a next turn will repeat for certain
    leader: "tuple[Sequence, int] | None" = None  # who computes its start, and how many tokens
    bookmark: Bookmark | None = None  # while it waits, how far it is known to match the cache
    pages: list[Page] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)  # for some consecutive pages
    first_window: int = 0  # the index of the first of those
    computed: int = 0
    cached: int | None = None  # prompt tokens found in the cache when it was first admitted
    state: int | None = None  # the slot of its recurrent state
    absorbed: int = 0  # how many tokens that state has taken in
    landmarks: set[int] = field(default_factory=set)  # positions where later prompts may resume
    snapshots: list[Snapshot] = field(default_factory=list)  # those taken at its landmarks
    finish_reason: str | None = None
    arrived: float = field(default_factory=time.time)  # It ranks what the lower tiers store.
    names: Names | None = None  # of its entries in those tiers
    saved: int = 0  # how many of its pages have been offered to them
    load: PrefixLoad | None = None  # While it is set, the sequence has its pages but does not run.
    load_attempts: int = 3  # how many more loads may fail before it computes instead
    _final_ids: "array[int]" = field(default_factory=lambda: array("q"))  # of full, computed pages

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the cache. The last one must give logits."""
        return 0 if self.uncached else len(self.tokens) - 1

    @property
    def window_end(self) -> int:
        return self.first_window + len(self.windows)

    @property
    def blocks(self) -> list[Block]:
        return [*self.pages, *self.windows]

    def outputs(self, count: int) -> int:
        """How many rows of logits its next `count` tokens need."""
        return count if self.uncached else int(count == self.pending)

    def page_ids(self) -> "array[int]":
        """Only the last few can have changed, so a step's cost does not grow with the context."""
        ids = self._final_ids + array("q", [page.id for page in self.pages[len(self._final_ids) :]])
        self._final_ids = ids[: self.computed // PAGE_SIZE]
        return ids

    def ids_at(self, index: int) -> list[int]:
        """Of one of the pages that it has yet to fill, and of that page's window pages."""
        window = self.windows[index - self.first_window].ids if self.windows else []
        return [self.pages[index].id, *window]

    def window_ids(self) -> np.ndarray:
        return np.array([window.ids for window in self.windows], np.int64)

    def restart(self) -> None:
        self.pages, self._final_ids, self.state = [], array("q"), None
        self.windows = []
        if self.names:
            self.names.forget_reply()
        self.computed = self.absorbed = self.first_window = 0
