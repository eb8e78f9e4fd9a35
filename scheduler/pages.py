"""KV pages, and the prefix cache over them.

Pages that hold tokens form a tree: a page's parent holds the tokens before it. A full page is
shared; one that matches only in part is copied, so a cache hit is exact to the token.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

from logits.tokens import Tokens, common_length
from runtime.batch import PAGE_SIZE

_by_tokens = attrgetter("tokens")


@dataclass(eq=False)
class Page:
    id: int
    users: int = 0
    version: int = 0  # how often it has been emptied
    tokens: list[int] = field(default_factory=list)  # those whose keys and values it holds
    parent: "Page | None" = None
    children: list["Page"] = field(default_factory=list)  # sorted by their tokens


class Bookmark(NamedTuple):
    """Remembers a path of full pages, without keeping them from eviction."""

    last: Page
    version: int

    @staticmethod
    def after(path: Sequence[Page]) -> "Bookmark | None":
        return Bookmark(path[-1], path[-1].version) if path else None

    def path(self) -> list[Page]:
        """It is empty if the last page has gone. If it has not, nor has any ancestor."""
        pages, page = [], self.last
        while page.parent and self.last.version == self.version:
            pages.append(page)
            page = page.parent
        return pages[::-1]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """Whoever uses a page uses its ancestors, and lets go of them last. So the least recently
    used of the idle pages is always a leaf.
    """

    def __init__(
        self, size: int, copy_page: Callable[[int, int], None], on_eviction: Callable[[Page], None]
    ) -> None:
        self.size = size
        self._copy_page = copy_page
        self._on_eviction = on_eviction
        self._empty = [Page(id_) for id_ in reversed(range(size))]
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._roots: WeakValueDictionary[str, Page] = WeakValueDictionary()

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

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

    def claim(self, path: list[Page], cached: int, total: int) -> list[Page]:
        """Pages for `total` tokens, the first `cached` taken from `path`. There must be enough."""
        whole, part = divmod(cached, PAGE_SIZE)
        # An idle page that we would only continue need not be copied.
        continued = bool(part) and not path[whole].users and len(path[whole].tokens) == part
        pages = path[: whole + continued]
        for page in pages:
            self._use(page)
        if part and not continued:
            source = path[whole]
            tokens, parent = source.tokens[:part], source.parent
            pages.append(self.allocate())  # which may be the source itself, if nothing is older
            self._copy_page(source.id, pages[-1].id)
            self._place(pages[-1], parent, tokens)
        return pages + [self.allocate() for _ in range(pages_for(total) - len(pages))]

    def allocate(self) -> Page:
        page = self._empty.pop() if self._empty else self._idle.popitem(last=False)[0]
        self._on_eviction(page)
        self._place(page, None, [])
        page.users, page.version = 1, page.version + 1
        return page

    def publish(self, root: Page, pages: list[Page], tokens: Tokens, span: range) -> None:
        """Records that the positions in `span` are computed. May swap a page for its twin."""
        for index in range(span.start // PAGE_SIZE, pages_for(span.stop)):
            parent = pages[index - 1] if index else root
            held = tokens.between(index * PAGE_SIZE, min((index + 1) * PAGE_SIZE, span.stop))
            if len(held) == PAGE_SIZE and (twin := _child(parent, held)):
                self._use(twin)
                self._place(pages[index], None, [])
                self.release([pages[index]])
                pages[index] = twin
            else:
                self._place(pages[index], parent, held)

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            if not page.users and page.tokens:
                self._idle[page] = None
            elif not page.users:
                self._empty.append(page)

    def _use(self, page: Page) -> None:
        self._idle.pop(page, None)
        page.users += 1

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
