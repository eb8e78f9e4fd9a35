"""Says how far the stores can take a sequence that is about to start, and what of it to save."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from runtime.batch import MOST_REVOCABLE, PAGE_SIZE
from runtime.paging import Sliding
from runtime.transfers import Fence, Location, Transfers
from scheduler.costs import StepCosts
from scheduler.pages import Block, Page
from scheduler.sequence import Sequence
from scheduler.snapshots import Snapshot
from scheduler.tiers.loading import LoadPlan, PrefixLoad
from scheduler.tiers.names import Names, window_name
from scheduler.tiers.saving import Entry, Saver
from scheduler.tiers.store import Store

LOADING_THREADS = 4
DEPTH_SECONDS = 1e-6  # Each page of depth lowers an entry's rank by this much; see `Store`.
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
        self.saver = Saver(transfers)
        self._stores = stores
        self._durable = [store for store in stores if store.is_durable]
        self._transfers = transfers
        self._fingerprint = fingerprint
        self._sliding = sliding
        self._costs = costs
        self._has_state = transfers.size(Location(slot=0)) > 0
        # Only computed pages and states get names, so this one fence also serves their eviction.
        self._fence: Fence = None
        self._threads = ThreadPoolExecutor(LOADING_THREADS, "loading")
        self._loads: list[PrefixLoad] = []  # those that may still hold a thread

    def match(self, sequence: Sequence, matched: int) -> int:
        """How many of its tokens have pages somewhere, if the device has those of `matched`."""
        names, end = self._names(sequence), matched // PAGE_SIZE
        while end < sequence.reusable // PAGE_SIZE and self._holder(names.page(end)):
            end += 1
        return max(matched, end * PAGE_SIZE)

    def plan(self, sequence: Sequence, cached: int, matched: int, stored: int) -> LoadPlan | None:
        """The device alone could resume after `cached` tokens. `stored` is what `match` gave."""
        self._loads = [load for load in self._loads if not load.future.done()]
        if (
            not sequence.load_attempts
            or sum(own.is_stuck for own in self._loads) >= LOADING_THREADS
        ):
            return None
        names, end = self._names(sequence), stored // PAGE_SIZE
        while (end := self._with_window(names, end)) * PAGE_SIZE > cached:
            position = end * PAGE_SIZE
            if (replayed := self._state_at(names, position)) is not None:
                work = self._costs.work(cached, position - cached, 0)
                start = min(matched // PAGE_SIZE * PAGE_SIZE, position)
                plan = LoadPlan(cached, start, position, replayed, work * self._costs.per_row)
                return plan if self._beats_computing(names, plan) else None
            end -= 1
        return None

    def load(self, sequence: Sequence, plan: LoadPlan) -> PrefixLoad:
        """The sequence has pages, windows and a slot of its own for all that is to be loaded."""
        pages, windows, first = sequence.pages, sequence.windows, sequence.first_window
        parts = self._parts(
            self._names(sequence),
            plan,
            page=lambda index: pages[index].ids,
            window=lambda index: windows[index - first].ids,
            slot=sequence.state,
        )
        entries = [Entry(name, place, _rank(sequence, depth)) for name, place, depth in parts]
        for store in self._stores:
            store.touch({entry.name: entry.rank for entry in entries})
        load = PrefixLoad(plan, entries, self._stores, self._transfers, self.saver, self._threads)
        self._loads.append(load)
        return load

    def save_pages(self, sequence: Sequence, keeps_window: Callable[[Sequence, int], bool]) -> None:
        """Names the pages that have been filled since the last call, and writes them through."""
        names, entries = self._names(sequence), []
        for index in range(sequence.saved, sequence.computed // PAGE_SIZE):
            page, rank = sequence.pages[index], _rank(sequence, index)
            page.name = names.page(index)
            entries.append(Entry(page.name, Location(page.ids), rank))
            if page.window and keeps_window(sequence, index):
                entries.append(Entry(names.window(index), Location(page.window.ids), rank))
        sequence.saved = sequence.computed // PAGE_SIZE
        self._write_through(entries)

    def save_state(self, sequence: Sequence, snapshot: Snapshot) -> None:
        """If it can resume where the sequence's last full page ends."""
        depth = sequence.computed // PAGE_SIZE
        if depth and (replayed := depth * PAGE_SIZE - snapshot.absorbed) >= 0:
            snapshot.name = self._names(sequence).state(depth * PAGE_SIZE, replayed)
            location = Location(slot=snapshot.slot)
            self._write_through([Entry(snapshot.name, location, _rank(sequence, depth))])

    def save_evicted(self, item: Block | Snapshot) -> None:
        if isinstance(item, Snapshot):
            name, location = item.name, Location(slot=item.slot)
        elif isinstance(item, Page):
            name, location = item.name, Location(item.ids)
        else:
            page_name = item.parent.name if item.parent else None
            name, location = page_name and window_name(page_name), Location(item.ids)
        if name:
            self.saver.save([Entry(name, location, time.time())], self._stores, self._fence)

    def close(self) -> None:
        self.saver.close()
        for store in self._stores:
            store.close()

    def _write_through(self, entries: list[Entry]) -> None:
        if entries:
            self._fence = self._transfers.fence()
            self.saver.save(entries, self._durable, self._fence)

    def _names(self, sequence: Sequence) -> Names:
        if not sequence.names:
            sequence.names = Names(self._fingerprint, sequence.tenant, sequence.tokens)
        return sequence.names

    def _holder(self, name: str) -> Store | None:
        if name in self.saver:  # Asked first, since it leaves the saver only after it is stored.
            return self._stores[0]
        return next((store for store in self._stores if name in store), None)

    def _with_window(self, names: Names, end: int) -> int:
        """The most pages, up to `end`, after which a whole window is stored."""
        position = self._sliding.last_whole(
            end * PAGE_SIZE, lambda index: bool(self._holder(names.window(index)))
        )
        return position // PAGE_SIZE

    def _state_at(self, names: Names, position: int) -> int | None:
        """How many tokens a stored state must replay to resume at this position."""
        if not self._has_state:
            return 0
        counts = range(MOST_REVOCABLE + 1)
        return next((count for count in counts if self._holder(names.state(position, count))), None)

    def _parts(
        self,
        names: Names,
        plan: LoadPlan,
        page: Callable[[int], list[int]],
        window: Callable[[int], list[int]],
        slot: int | None,
    ) -> list[tuple[str, Location, int]]:
        """Names, locations and depths. Pages come first, since they are of use without the rest."""
        end = plan.position // PAGE_SIZE
        parts = [(names.page(i), Location(page(i)), i) for i in range(plan.start // PAGE_SIZE, end)]
        if self._sliding.pages:
            indices = range(self._sliding.first_seen(plan.position), end)
            parts += [(names.window(i), Location(window(i)), i) for i in indices]
        if self._has_state:
            parts.append((names.state(plan.position, plan.replayed), Location(slot=slot), end))
        return parts

    def _beats_computing(self, names: Names, plan: LoadPlan) -> bool:
        # Only the sizes matter here, so any place will do.
        parts = self._parts(names, plan, lambda _: [0], lambda _: [0] * self._sliding.pages, 0)
        sizes = dict.fromkeys(self._stores, 0)
        for name, location, _ in parts:
            sizes[self._holder(name) or self._stores[-1]] += self._transfers.size(location)
        if sum(s.seconds_per_byte * size for s, size in sizes.items()) < plan.seconds_to_compute:
            return True
        for store in filter(sizes.get, self._stores):
            if store.seconds_per_byte > type(store).seconds_per_byte:
                store.seconds_per_byte *= RECOVERY
        return False


def _rank(sequence: Sequence, depth: int) -> float:
    return sequence.arrived - DEPTH_SECONDS * depth
