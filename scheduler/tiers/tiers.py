"""Says how far the stores can take a sequence that is about to start, and what of it to save."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from runtime.batch import MOST_REVOCABLE, PAGE_SIZE
from runtime.paging import Sliding
from runtime.transfers import Location, Transfers
from scheduler.costs import StepCosts
from scheduler.sequence import Sequence
from scheduler.snapshots import Snapshot
from scheduler.tiers.loading import Load, Stored
from scheduler.tiers.names import Names
from scheduler.tiers.saving import Entry, Saver
from scheduler.tiers.store import Store

LOADING_THREADS = 4
RECOVERY = 0.9  # Each refusal trusts a slow store a little more, or it would never be tried again.


class Tiers:
    """Only full pages are stored, so a sequence resumes where one ends. With windows or a state,
    that is the last such place before a landmark.
    """

    def __init__(
        self,
        stores: list[Store],
        transfers: Transfers,
        fingerprint: bytes,
        sliding: Sliding,
        costs: StepCosts,
    ) -> None:
        """The fastest store comes first."""
        self.saver = Saver(stores, transfers)
        self._stores = stores
        self._transfers = transfers
        self._fingerprint = fingerprint
        self._sliding = sliding
        self._costs = costs
        self._has_state = transfers.size(Location(slot=0)) > 0
        self._threads = ThreadPoolExecutor(LOADING_THREADS, "loading")

    def find(self, sequence: Sequence, matched: int, cached: int) -> Stored | None:
        """The device has the pages for `matched` tokens, and could resume after `cached`."""
        names = self._names(sequence)
        names.forget_reply()
        sequence.saved = min(sequence.saved, cached // PAGE_SIZE)
        end = matched // PAGE_SIZE
        while end < sequence.reusable // PAGE_SIZE and self._holder(names.page(end)):
            end += 1
        while sequence.may_load and (end := self._with_window(names, end)) * PAGE_SIZE > cached:
            position = end * PAGE_SIZE
            if (behind := self._state_at(names, position)) is not None:
                work = self._costs.work(cached, position - cached, 0)
                start = min(matched // PAGE_SIZE * PAGE_SIZE, position)
                stored = Stored(cached, start, position, behind, work * self._costs.per_row)
                return stored if self._beats_computing(names, stored) else None
            end -= 1
        return None

    def load(self, sequence: Sequence, stored: Stored) -> Load:
        """The sequence has pages, windows and a slot of its own for all that is to be loaded."""
        pages, windows, first = sequence.pages, sequence.windows, sequence.first_window
        entries = self._entries(
            self._names(sequence),
            stored,
            page=lambda index: pages[index].ids,
            window=lambda index: windows[index - first].ids,
            slot=sequence.state,
        )
        self.saver.touch(entries, sequence.arrived)
        return Load(stored, entries, self._stores, self._transfers, self._threads)

    def save_pages(self, sequence: Sequence, keeps_window: Callable[[Sequence, int], bool]) -> None:
        """Those that have been filled since the last call, and the windows worth keeping."""
        names, entries = self._names(sequence), []
        for index in range(sequence.saved, sequence.computed // PAGE_SIZE):
            page = sequence.pages[index]
            entries.append(Entry(names.page(index), Location(page.ids), index))
            if page.window and keeps_window(sequence, index):
                entries.append(Entry(names.window(index), Location(page.window.ids), index))
        sequence.saved = sequence.computed // PAGE_SIZE
        if entries:
            self.saver.save(entries, sequence.arrived)

    def save_state(self, sequence: Sequence, snapshot: Snapshot) -> None:
        """If it can resume where the sequence's last full page ends."""
        depth = sequence.computed // PAGE_SIZE
        if depth and (behind := depth * PAGE_SIZE - snapshot.absorbed) >= 0:
            name = self._names(sequence).state(depth * PAGE_SIZE, behind)
            self.saver.save([Entry(name, Location(slot=snapshot.slot), depth)], sequence.arrived)

    def _names(self, sequence: Sequence) -> Names:
        if not sequence.names:
            sequence.names = Names(self._fingerprint, sequence.tenant, sequence.tokens)
        return sequence.names

    def _holder(self, name: str) -> Store | None:
        return next((store for store in self._stores if name in store), None)

    def _with_window(self, names: Names, end: int) -> int:
        """The most pages, up to `end`, after which a whole window is stored."""
        position = self._sliding.last_whole(
            end * PAGE_SIZE, lambda index: bool(self._holder(names.window(index)))
        )
        return position // PAGE_SIZE

    def _state_at(self, names: Names, position: int) -> int | None:
        """How far behind this position a stored state is."""
        if not self._has_state:
            return 0
        lags = range(MOST_REVOCABLE + 1)
        return next((lag for lag in lags if self._holder(names.state(position, lag))), None)

    def _entries(
        self,
        names: Names,
        stored: Stored,
        page: Callable[[int], list[int]],
        window: Callable[[int], list[int]],
        slot: int | None,
    ) -> list[Entry]:
        """The pages come first, since they are of use even if the rest is damaged."""
        end = stored.position // PAGE_SIZE
        indices = range(stored.start // PAGE_SIZE, end)
        entries = [Entry(names.page(index), Location(page(index)), index) for index in indices]
        if self._sliding.pages:
            indices = range(self._sliding.first_seen(stored.position), end)
            entries += [Entry(names.window(i), Location(window(i)), i) for i in indices]
        if self._has_state:
            name = names.state(stored.position, stored.behind)
            entries.append(Entry(name, Location(slot=slot), end))
        return entries

    def _beats_computing(self, names: Names, stored: Stored) -> bool:
        # Only the sizes matter here, so any place will do.
        entries = self._entries(
            names, stored, lambda _: [0], lambda _: [0] * self._sliding.pages, 0
        )
        sizes = dict.fromkeys(self._stores, 0)
        for name, location, _ in entries:
            sizes[self._holder(name) or self._stores[-1]] += self._transfers.size(location)
        if sum(s.seconds_per_byte * size for s, size in sizes.items()) < stored.seconds_to_compute:
            return True
        for store in filter(sizes.get, self._stores):
            store.seconds_per_byte *= RECOVERY
        return False
