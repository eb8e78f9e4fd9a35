"""The order in which idle things leave the cache."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")

PROTECTED_SECONDS = 600  # A session that is silent for longer has probably been abandoned.


class EvictionQueue(Generic[Item]):
    """Spare items go first, then ordinary ones, and protected ones last. Within each class the
    oldest goes first. Protection lasts while an item is in use. When it runs out, or too much is
    protected, an idle item becomes the newest ordinary one.
    """

    def __init__(self, most_protected: float, size: Callable[[Item], int] = lambda _: 1) -> None:
        self.idle_size = 0
        self.unprotected_size = 0  # of the idle
        self._most_protected = most_protected
        self._size = size
        self._idle: set[Item] = set()
        self._spare: OrderedDict[Item, None] = OrderedDict()
        self._ordinary: OrderedDict[Item, None] = OrderedDict()
        self._deadlines: OrderedDict[Item, float] = OrderedDict()  # of the protected
        self._protected_size = 0

    def add(self, item: Item, spare: bool = False) -> None:
        self.remove(item)
        self._idle.add(item)
        self.idle_size += self._size(item)
        if item not in self._deadlines:
            (self._spare if spare else self._ordinary)[item] = None
            self.unprotected_size += self._size(item)

    def remove(self, item: Item) -> None:
        """It is in use again."""
        if item in self._idle:
            self._idle.remove(item)
            self.idle_size -= self._size(item)
            if item not in self._deadlines:
                self.unprotected_size -= self._size(item)
            self._spare.pop(item, None)
            self._ordinary.pop(item, None)

    def forget(self, item: Item) -> None:
        """It is gone."""
        self.remove(item)
        if self._deadlines.pop(item, None) is not None:
            self._protected_size -= self._size(item)

    def protect(self, items: Iterable[Item]) -> None:
        """They will leave in this order."""
        deadline = time.monotonic() + PROTECTED_SECONDS
        for item in items:
            is_idle = item in self._idle
            self.forget(item)
            self._deadlines[item] = deadline
            self._protected_size += self._size(item)
            if is_idle:
                self.add(item)
        while self._protected_size > self._most_protected:
            self._demote_oldest()

    def demote(self, item: Item, spare: bool) -> None:
        """It loses any protection. If it is idle, it can be made spare as well."""
        if spare or item in self._deadlines:
            is_idle = item in self._idle
            self.forget(item)
            if is_idle:
                self.add(item, spare)

    def is_spare(self, item: Item) -> bool:
        return item in self._spare

    def oldest(self) -> Item:
        """The next to go. There must be one."""
        now = time.monotonic()
        while self._deadlines and next(iter(self._deadlines.values())) < now:
            self._demote_oldest()
        while not (self._spare or self._ordinary):
            self._demote_oldest()
        return next(iter(self._spare or self._ordinary))

    def _demote_oldest(self) -> None:
        self.demote(next(iter(self._deadlines)), spare=False)
