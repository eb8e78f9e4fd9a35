"""KV pages, and the prefix cache over them.

Pages that hold tokens form a tree: a page's parent holds the tokens before it. A full page is
shared; one that matches only in part is copied, so a cache hit is exact to the token. A page's
window pages (see `runtime.paging`) hang on it, and may be evicted before it is.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

from logits.tokens import Tokens, common_length
from runtime.batch import PAGE_SIZE, pages_for
from scheduler.eviction import EvictionQueue

PROTECTED_SHARE = 7 / 8  # of the pool, at most, so that other prompts can be cached too

_by_tokens = attrgetter("tokens")


@dataclass(eq=False)
class Page:
    id: int
    users: int = 1
    tokens: list[int] = field(default_factory=list)  # those whose keys and values it holds
    parent: "Page | None" = None
    children: list["Page"] = field(default_factory=list)  # sorted by their tokens
    window: "Window | None" = None
    name: str | None = None  # in the lower tiers, once it is full

    @property
    def ids(self) -> list[int]:
        return [self.id]


@dataclass(eq=False)
class Window:
    """The window pages for one page's tokens. Whoever uses them uses that page."""

    ids: list[int]
    users: int = 1
    parent: Page | None = None  # once they are computed
    is_kept: bool = False  # whether a prompt is likely to resume soon after them


Block = Page | Window


class Bookmark(NamedTuple):
    """Remembers a path of full pages, without keeping them from eviction."""

    last: Page

    @staticmethod
    def after(path: Sequence[Page]) -> "Bookmark | None":
        return Bookmark(path[-1]) if path else None

    def path(self) -> list[Page]:
        """It is empty if the last page has gone. If it has not, nor has any ancestor."""
        pages, page = [], self.last
        while page.parent:
            pages.append(page)
            page = page.parent
        return pages[::-1]


class PagePool:
    """Whoever uses a page uses its ancestors, and lets go of them last. So the next of the idle
    pages to go is always a leaf.
    """

    def __init__(
        self,
        size: int,
        window_pages: int,
        copy_pages: Callable[[list[int], list[int]], None],
        on_eviction: Callable[[Block], None],
    ) -> None:
        """`on_eviction` is not told of spare windows."""
        self.size = size
        self._window_pages = window_pages
        self._copy_pages = copy_pages
        self._on_eviction = on_eviction
        self._empty = list(reversed(range(size)))
        self._idle = EvictionQueue[Block](PROTECTED_SHARE * size, lambda block: len(block.ids))
        self._roots: WeakValueDictionary[str, Page] = WeakValueDictionary()

    @property
    def available(self) -> int:
        return len(self._empty) + self._idle.idle_size

    @property
    def unprotected(self) -> int:
        """How many of the available pages no waiting session needs."""
        return len(self._empty) + self._idle.unprotected_size

    def root(self, tenant: str) -> Page:
        return self._roots.setdefault(tenant, Page(-1))

    def match(
        self, root: Page, tokens: Tokens, limit: int, known: list[Page]
    ) -> tuple[list[Page], int]:
        """The pages that hold the longest known start of the first `limit` tokens, and its length.
        The search starts after the `known` pages.
        """
        path, length = list(known), len(known) * PAGE_SIZE
        parent = path[-1] if path else root
        wanted = tokens.between(length, min(length + PAGE_SIZE, limit))
        while len(wanted) == PAGE_SIZE and (child := _child(parent, wanted)):
            path.append(child)
            parent, length = child, length + PAGE_SIZE
            wanted = tokens.between(length, min(length + PAGE_SIZE, limit))
        # The children are sorted, so the best partial match is beside where `wanted` would go.
        at = bisect_left(parent.children, wanted, key=_by_tokens)
        neighbours = parent.children[max(at - 1, 0) : at + 1]
        shared = [common_length(page.tokens, wanted) for page in neighbours]
        if not any(shared):
            return path, length
        return [*path, neighbours[shared.index(max(shared))]], length + max(shared)

    def resume(self, source: Page, count: int) -> Page:
        """A page for one user, with the first `count` tokens of `source`, and with its window."""
        blocks: list[Block] = [source, source.window] if source.window else [source]
        # An idle page that we would only continue need not be copied.
        if not source.users and len(source.tokens) == count:
            self.use(blocks)
            return source
        tokens, parent = source.tokens[:count], source.parent
        page = self.allocate()  # This may evict the source, but its memory is not yet written over.
        ids = page.ids + (self.attach(self.allocate_window(), page).ids if blocks[1:] else [])
        self._copy_pages([id_ for block in blocks for id_ in block.ids], ids)
        self._place(page, parent, tokens)
        return page

    def allocate(self) -> Page:
        return Page(self._take(1)[0])

    def allocate_window(self) -> Window:
        return Window(self._take(self._window_pages))

    def attach(self, window: Window, page: Page) -> Window:
        """Returns the window that its user now holds. That is the page's, if it had one."""
        if not page.window:
            page.window, window.parent = window, page
        elif page.window is not window:
            self.use([page.window])
            self.release([window])
        return page.window

    def publish(self, root: Page, pages: list[Page], tokens: Tokens, span: range) -> None:
        """Records that the positions in `span` are computed. May swap a page for its twin."""
        for index in range(span.start // PAGE_SIZE, pages_for(span.stop)):
            parent = pages[index - 1] if index else root
            held = tokens.between(index * PAGE_SIZE, min((index + 1) * PAGE_SIZE, span.stop))
            if len(held) == PAGE_SIZE and (twin := _child(parent, held)):
                self.use([twin])
                self._detach(pages[index])
                self.release([pages[index]])
                pages[index] = twin
            else:
                self._place(pages[index], parent, held)

    def use(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._idle.remove(block)
            block.users += 1

    def release(self, blocks: Sequence[Block], spare: bool = False) -> None:
        """The last of them will be evicted first. `spare` ones go before all others."""
        for block in reversed(blocks):
            block.users -= 1
            if not block.users and block.parent:
                self._idle.add(block, spare)
            elif not block.users:
                self._free(block)

    def protect(self, blocks: Sequence[Block]) -> None:
        """They outlast all others for a while. The last goes first, so list ancestors first."""
        self._idle.protect(block for block in reversed(blocks) if block.parent)

    def demote(self, window: Window, spare: bool) -> None:
        window.is_kept &= not spare
        self._idle.demote(window, spare)

    def _take(self, count: int) -> list[int]:
        while len(self._empty) < count:
            block = self._idle.oldest()
            if isinstance(block, Page) and block.window:
                block = block.window
            if not self._idle.is_spare(block):
                self._on_eviction(block)
            self._detach(block)
            self._free(block)
        return [self._empty.pop() for _ in range(count)]

    def _free(self, block: Block) -> None:
        self._idle.forget(block)
        self._empty += block.ids

    def _detach(self, block: Block) -> None:
        if isinstance(block, Page):
            self._place(block, None, [])
            if block.window:
                self._detach(block.window)
        elif block.parent:
            block.parent.window = None
            block.parent = None

    def _place(self, page: Page, parent: Page | None, tokens: list[int]) -> None:
        if page.parent:
            siblings = page.parent.children
            del siblings[siblings.index(page, bisect_left(siblings, page.tokens, key=_by_tokens))]
        page.parent, page.tokens = parent, tokens
        if parent:
            insort(parent.children, page, key=_by_tokens)


def _child(parent: Page, tokens: list[int]) -> Page | None:
    children = parent.children
    at = bisect_left(children, tokens, key=_by_tokens) if len(children) > 1 else 0
    return children[at] if at < len(children) and children[at].tokens == tokens else None
