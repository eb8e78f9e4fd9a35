"""Which window pages a sequence holds: those that its sliding layers see now, or soon will.

Those that it has passed are the first to be evicted, except before a landmark, where a later
prompt is likely to resume.
"""

from collections.abc import Iterable

from runtime.batch import PAGE_SIZE, pages_for
from runtime.paging import ROLLBACK, Sliding
from scheduler.pages import Page, PagePool, Window
from scheduler.sequence import Sequence

CHUNK_SHARE = 1 / 16  # of the pool, at most, is taken only to make one prompt's chunks larger


class Windows:
    """A model without window pages never has any to hold, so each method then does nothing."""

    def __init__(self, pool: PagePool, sliding: Sliding) -> None:
        self._pool = pool
        self._sliding = sliding

    def latest(self, path: list[Page], limit: int) -> int:
        return self._sliding.last_whole(limit, lambda index: bool(path[index].window))

    def needed(self, sequence: Sequence, position: int) -> int:
        """How many window pages it needs at most, to start at this position or a later one."""
        ahead = pages_for(len(sequence.tokens)) - self._sliding.first_seen(position)
        return self._sliding.pages * min(ahead, self._sliding.reach)

    def begin(self, sequence: Sequence, position: int, path: list[Page]) -> None:
        """Shares the windows that the full pages of `path` have for a token at this position."""
        if self._sliding.pages:
            sequence.first_window = self._sliding.first_seen(position)
            seen = path[sequence.first_window : position // PAGE_SIZE]
            sequence.windows = [page.window for page in seen if page.window]
            self._pool.use(sequence.windows)

    def missing(self, sequence: Sequence, extra: int) -> int:
        """How many more window pages `reserve` would take."""
        return self._sliding.pages * max(self._end(sequence, extra) - sequence.window_end, 0)

    def reserve(self, sequence: Sequence, extra: int) -> None:
        while self.missing(sequence, extra):
            sequence.windows.append(self._pool.allocate_window())

    def extend(self, sequence: Sequence, count: int) -> int:
        """Takes what it can for its next `count` tokens, and returns how many then have room."""
        if not self._sliding.pages:
            return count
        most = self._sliding.reach + int(CHUNK_SHARE * self._pool.size) // self._sliding.pages
        end = min(pages_for(sequence.computed + count), sequence.first_window + most)
        while sequence.window_end < end and self._pool.unprotected >= self._sliding.pages:
            sequence.windows.append(self._pool.allocate_window())
        return min(count, sequence.window_end * PAGE_SIZE - sequence.computed)

    def publish(self, sequence: Sequence, start: int) -> None:
        """Hangs the windows computed since `start` on their pages, or swaps them for twins."""
        first = max(start // PAGE_SIZE, sequence.first_window)
        for index in range(first, min(pages_for(sequence.computed), sequence.window_end)):
            at = index - sequence.first_window
            sequence.windows[at] = self._pool.attach(sequence.windows[at], sequence.pages[index])

    def slide(self, sequence: Sequence) -> None:
        first = self._sliding.first_seen(sequence.computed - ROLLBACK)
        while sequence.windows and sequence.first_window < first:
            window = sequence.windows.pop(0)
            window.is_kept |= self.is_kept(sequence, sequence.first_window)
            self._pool.release([window], spare=not window.is_kept)
            sequence.first_window += 1

    def is_kept(self, sequence: Sequence, index: int) -> bool:
        return any(index in self._indices(mark) for mark in sequence.landmarks)

    def before(self, sequence: Sequence, positions: Iterable[int]) -> list[Window]:
        """Those that are still there, of the windows needed to resume at these positions."""
        pages = (sequence.pages[own.start : own.stop] for own in map(self._indices, positions))
        return [page.window for own in pages for page in own if page.window]

    def _indices(self, position: int) -> range:
        """The pages from which a sequence can resume at this position, or a little earlier."""
        return range(self._sliding.first_seen(position - ROLLBACK), pages_for(position))

    def _end(self, sequence: Sequence, extra: int) -> int:
        """A prompt gets its window pages chunk by chunk. A draft follows its last chunk."""
        end = pages_for(len(sequence.tokens) + extra)
        return end if extra else min(end, sequence.first_window + self._sliding.reach)
