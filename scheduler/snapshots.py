"""Slots for recurrent states. Each is free, or belongs to a running sequence, or is a snapshot.

A model with state can resume only where it has a snapshot. One hangs on the last full page before
it, and goes when that page does.
"""

from collections.abc import Callable
from dataclasses import dataclass

from logits.tokens import Tokens, common_length
from runtime.batch import PAGE_SIZE
from scheduler.eviction import EvictionQueue
from scheduler.pages import Page

PROTECTED_SHARE = 1 / 2  # of the slots, at most, since running sequences take snapshots too


@dataclass(eq=False)
class Snapshot:
    """A sequence can resume anywhere from `absorbed` to the end of `tail`, since the slot also
    holds the inputs of the tokens between.
    """

    slot: int
    page: Page
    absorbed: int
    tail: list[int]  # the tokens after the page
    given_up_by: int | None  # the sequence whose own slot it was, if it is not a copy
    name: str | None = None  # in the lower tiers, if it can resume where a page ends


class StateSlots:
    def __init__(
        self,
        size: int,
        copy_state: Callable[[int, int], None],
        on_eviction: Callable[[Snapshot], None],
        before_write: Callable[[int], None],
    ) -> None:
        self.size = size
        self._copy_state = copy_state
        self._on_eviction = on_eviction  # It is not told of spare snapshots.
        self._before_write = before_write
        self._free = list(reversed(range(size)))
        self._by_page: dict[Page, list[Snapshot]] = {}
        self._by_use = EvictionQueue[Snapshot](PROTECTED_SHARE * size)

    @property
    def available(self) -> int:
        return len(self._free) + self._by_use.idle_size

    def latest(self, nodes: list[Page], tokens: Tokens, limit: int) -> tuple[int, Snapshot | None]:
        """The furthest position up to `limit` at which `tokens` can resume, and from what.
        `nodes` are the root and the pages that hold those tokens.
        """
        for depth in reversed(range(min(len(nodes), limit // PAGE_SIZE + 1))):
            if snapshots := self._by_page.get(nodes[depth]):
                start = depth * PAGE_SIZE
                wanted = tokens.between(start, min(limit, start + 2 * PAGE_SIZE))
                reaches = [
                    (start + common_length(snapshot.tail, wanted), snapshot)
                    for snapshot in snapshots
                    if snapshot.absorbed <= limit
                    and snapshot.tail[: snapshot.absorbed - start]
                    == wanted[: snapshot.absorbed - start]
                ]
                if reaches:
                    return max(reaches, key=lambda reach: reach[0])
        return 0, None

    def claim(self, source: Snapshot | None, sequence_id: int) -> int:
        """A slot for a sequence that starts from this snapshot, or from nothing."""
        if not source:
            return self._allocate()
        if source.given_up_by == sequence_id:  # Requeuing must not crowd out others' snapshots.
            self._remove(source)
            self._before_write(source.slot)
            return source.slot
        self._by_use.add(source)
        return self._copy(source.slot)

    def save(self, state: Snapshot) -> Snapshot | None:
        """`state` names a running sequence's slot, which is copied unless it is given up."""
        is_given_up = state.given_up_by is not None
        for other in self._by_page.get(state.page, ()):
            if other.absorbed <= state.absorbed and other.tail[: len(state.tail)] == state.tail:
                self._by_use.add(other)
                if is_given_up:
                    self.release(state.slot)
                return other
        if not is_given_up:
            if not self.available:
                return None
            state.slot = self._copy(state.slot)
        self._by_page.setdefault(state.page, []).append(state)
        self._by_use.add(state)
        return state

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def protect(self, snapshots: list[Snapshot]) -> None:
        self._by_use.protect(own for own in snapshots if own in self._by_page.get(own.page, ()))

    def demote(self, snapshot: Snapshot, spare: bool) -> None:
        self._by_use.demote(snapshot, spare)

    def forget(self, page: Page) -> None:
        for snapshot in list(self._by_page.get(page, ())):
            self._drop(snapshot)

    def _copy(self, source: int) -> int:
        slot = self._allocate()  # If nothing is older, this is the source itself.
        if slot != source:
            self._copy_state(source, slot)
        return slot

    def _allocate(self) -> int:
        if not self._free:
            self._drop(self._by_use.oldest())
        self._before_write(self._free[-1])
        return self._free.pop()

    def _drop(self, snapshot: Snapshot) -> None:
        if not self._by_use.is_spare(snapshot):
            self._on_eviction(snapshot)
        self._remove(snapshot)
        self.release(snapshot.slot)

    def _remove(self, snapshot: Snapshot) -> None:
        self._by_use.forget(snapshot)
        self._by_page[snapshot.page].remove(snapshot)
        if not self._by_page[snapshot.page]:
            del self._by_page[snapshot.page]
