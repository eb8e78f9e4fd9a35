"""The one owner of pages, state slots and snapshots. It says what of a sequence is known already,
and whether the rest fits.
"""

from typing import NamedTuple, Protocol

from runtime.batch import PAGE_SIZE, Span, pages_for
from runtime.paging import Sliding
from runtime.transfers import Location
from scheduler.pages import Block, Bookmark, Page, PagePool
from scheduler.sequence import Sequence
from scheduler.snapshots import Snapshot, StateSlots
from scheduler.tiers.loading import LoadPlan, PrefixLoad
from scheduler.tiers.tiers import Tiers
from scheduler.turns import Turns
from scheduler.windows import Windows


class Storage(Protocol):
    """The memory that is managed. `runtime.model.Model` is one."""

    pages: int
    sliding: Sliding
    slots: int  # 0 if the model has no recurrent state
    most_revocable: int  # how many tokens a state can stay behind its sequence
    asynchronous: bool  # whether a token is parsed while the next pass runs

    def copy_pages(self, sources: list[int], targets: list[int]) -> None: ...

    def copy_state(self, source: int, target: int) -> None: ...


class Hit(NamedTuple):
    path: list[Page]
    matched: int  # tokens whose keys and values are in `path`
    cached: int  # of those, how many need not be computed again
    snapshot: Snapshot | None


class Cache:
    def __init__(self, storage: Storage, tiers: Tiers | None = None) -> None:
        self.sliding = storage.sliding
        self.slots = StateSlots(
            storage.slots, storage.copy_state, self._snapshot_evicted, self._before_state_write
        )
        self.pages = PagePool(storage.pages, self.sliding.pages, self._copy_pages, self._evicted)
        self.loaded_tokens = 0  # from the lower tiers, since the start
        self._storage = storage
        self._tiers = tiers
        self._windows = Windows(self.pages, self.sliding)
        self._turns = Turns(self.pages, self.slots)
        self._most_revocable = storage.most_revocable
        # A token that is parsed late is rolled back after the state has moved on by one more.
        self._decoding_slack = int(storage.asynchronous)

    def find(self, sequence: Sequence) -> Hit:
        """It goes on from the sequence's bookmark, so asking at every step costs little."""
        tokens, root, limit = sequence.tokens, sequence.root, sequence.reusable
        known = sequence.bookmark.path() if sequence.bookmark else []
        path, matched = self.pages.match(root, tokens, limit, known[: limit // PAGE_SIZE])
        sequence.bookmark = Bookmark.after(path[: matched // PAGE_SIZE])
        cached, snapshot = self._windows.latest(path, matched), None
        # A model with windows and a state needs a snapshot at a place where the window is whole.
        while self.slots.size:
            resumable, snapshot = self.slots.latest([root, *path], tokens, cached)
            if (cached := self._windows.latest(path, resumable)) == resumable:
                break
        return Hit(path, matched, cached, snapshot)

    def follow(self, sequence: Sequence, leader: Sequence, shared: int) -> None:
        """Takes the bookmark from a sequence that has computed the tokens that both start with."""
        known = leader.bookmark.path() if leader.bookmark else []
        known = leader.pages[: leader.computed // PAGE_SIZE] or known
        # What the leader had written then may have been rolled back since.
        count = min(shared, len(leader.tokens.prompt)) // PAGE_SIZE
        sequence.bookmark = Bookmark.after(known[:count]) or sequence.bookmark

    def shortfall(self, sequence: Sequence, hit: Hit) -> int:
        """How many more pages it needs to start. Sharing one that is in use costs none."""
        shared = sum(page.users > 0 for page in hit.path[: hit.cached // PAGE_SIZE])
        needed = pages_for(len(sequence.tokens)) + self._windows.needed(sequence, hit.cached)
        return needed - shared - self.pages.available

    def start(self, sequence: Sequence, hit: Hit) -> None:
        """If a lower tier holds more of it, it runs only after `end_load`."""
        tiers = self._tiers
        stored = tiers.match(sequence, hit.matched) if tiers else hit.matched
        if sequence.cached is None:
            # Later prompts often branch where this one leaves the known prefix.
            sequence.landmarks |= {sequence.history, stored}
        sequence.saved = min(sequence.saved, hit.cached // PAGE_SIZE)
        if tiers and (plan := tiers.plan(sequence, hit.cached, hit.matched, stored)):
            self._claim_for_load(sequence, hit.path, plan)
            sequence.load = tiers.load(sequence, plan)
        else:
            self._resume(sequence, hit)
            sequence.cached = hit.cached if sequence.cached is None else sequence.cached

    def end_load(self, sequence: Sequence, load: PrefixLoad) -> bool:
        """Whether it can run now. If not, it must start again, with whatever did arrive."""
        load.stop()
        if not load.is_whole:
            # After a miss a shorter load may succeed. A store that hangs would do so again.
            sequence.load_attempts = sequence.load_attempts - 1 if load.missed else 0
            return False
        cached, start, position, replayed, _ = load.plan
        self.loaded_tokens += position - cached
        sequence.load, sequence.absorbed = None, position - replayed
        sequence.cached = position if sequence.cached is None else sequence.cached
        sequence.landmarks.add(position)
        self._windows.publish(sequence, 0)
        self._publish(sequence, position - start)
        self._take_snapshot(sequence)
        return True

    def reserve(self, sequence: Sequence, extra: int) -> bool:
        """Pages for its tokens and `extra` more, if they can be had without preempting."""
        missing = max(pages_for(len(sequence.tokens) + extra) - len(sequence.pages), 0)
        if missing + self._windows.missing(sequence, extra) > self.pages.available:
            return False
        sequence.pages += (self.pages.allocate() for _ in range(missing))
        self._windows.reserve(sequence, extra)
        return True

    def fit(self, sequence: Sequence, count: int) -> int:
        """How many of its next `count` tokens one step can take. It reserves room for them."""
        if sequence.state is not None:  # The state must still be there to save at each landmark.
            gaps = (mark - sequence.computed for mark in self._snapshot_marks(sequence))
            count = min([count, *(gap + self._most_revocable for gap in gaps if gap > 0)])
        count = self._windows.extend(sequence, min(count, sequence.pending))
        if self._tiers:  # A chunk stops before evicted pages that are still being copied out.
            for index in range(
                sequence.computed // PAGE_SIZE + 1, pages_for(sequence.computed + count)
            ):
                if self._tiers.saver.is_copying(Location(sequence.ids_at(index))):
                    return index * PAGE_SIZE - sequence.computed
        return count

    def draft_room(self, sequence: Sequence, wanted: int) -> int:
        """A state must be able to leave out a whole draft, and the step's tokens before it."""
        if sequence.state is None:
            return wanted
        return max(min(wanted, self._most_revocable - sequence.pending), 0)

    def span(self, sequence: Sequence, count: int, draft: list[int]) -> Span:
        """Its next tokens. If the pass then fails, call `discard_state`."""
        start = sequence.computed
        tokens = sequence.tokens.between(start, start + count) + draft
        if self._tiers:
            for index in range(start // PAGE_SIZE, pages_for(start + len(tokens))):
                self._tiers.saver.finish(Location(sequence.ids_at(index)))
        span = Span(tokens, start, sequence.page_ids(), sequence.outputs(count) + len(draft))
        if sequence.windows:
            ids = sequence.window_ids()
            span = span._replace(window_pages=ids, first_window=sequence.first_window)
        if sequence.state is None:
            return span
        # Replaying costs a little, so only a prompt's chunk leaves out as much as it can.
        replayed = start - sequence.absorbed
        slack = replayed if count > 1 else min(replayed, self._decoding_slack)
        revocable = min(self._most_revocable, len(tokens) + slack)
        sequence.absorbed = start + len(tokens) - revocable
        return span._replace(state=sequence.state, replayed=replayed, revocable=revocable)

    def advance(self, sequence: Sequence, count: int) -> None:
        done = range(sequence.computed, sequence.computed + count)
        self._publish(sequence, count)
        if self.slots.size and any(mark - 1 in done for mark in self._snapshot_marks(sequence)):
            self._take_snapshot(sequence)

    def release(self, sequence: Sequence) -> None:
        """What it has computed stays cached, but for any tokens that were rolled back."""
        if not sequence.pages:
            return
        if sequence.load:
            self._abandon_load(sequence, sequence.load)
        sequence.computed = min(sequence.computed, len(sequence.tokens))
        if sequence.absorbed > sequence.computed or not sequence.computed:
            self.discard_state(sequence)
        last = self._save_state(sequence, give_up=True)
        sequence.bookmark = Bookmark.after(sequence.pages[: sequence.computed // PAGE_SIZE])
        if sequence.finish_reason:
            self._end_turn(sequence, [last] if last else [])
        self.pages.release(sequence.blocks)
        sequence.restart()

    def discard_state(self, sequence: Sequence) -> None:
        if sequence.state is not None:
            self.slots.release(sequence.state)
            sequence.state = None

    def _resume(self, sequence: Sequence, hit: Hit) -> None:
        if self.slots.size:
            sequence.state = self.slots.claim(hit.snapshot, sequence.id)
            sequence.absorbed = hit.snapshot.absorbed if hit.snapshot else 0
        is_at_history = hit.cached + PAGE_SIZE > sequence.history
        # So near its history's end it may take no snapshot, and this one must serve the next turn.
        if hit.snapshot and is_at_history and not sequence.snapshots:
            sequence.snapshots.append(hit.snapshot)
        whole, part = divmod(hit.cached, PAGE_SIZE)
        sequence.pages, sequence.computed = hit.path[:whole], hit.cached
        self.pages.use(sequence.pages)
        self._windows.begin(sequence, hit.cached, sequence.pages)
        if part:
            sequence.pages.append(page := self.pages.resume(hit.path[whole], part))
            sequence.windows += [page.window] if page.window else []
        self.reserve(sequence, 0)

    def _claim_for_load(self, sequence: Sequence, path: list[Page], plan: LoadPlan) -> None:
        """It shares the pages that the device has. Its windows and its state are all loaded."""
        if self.slots.size:
            sequence.state = self.slots.claim(None, sequence.id)
        sequence.pages, sequence.computed = path[: plan.start // PAGE_SIZE], plan.start
        self.pages.use(sequence.pages)
        self._windows.begin(sequence, plan.position, [])
        self.reserve(sequence, 0)

    def _abandon_load(self, sequence: Sequence, load: PrefixLoad) -> None:
        """The pages that have arrived stay cached."""
        load.stop()
        arrived = min(load.loaded * PAGE_SIZE, load.plan.position - load.plan.start)
        self.discard_state(sequence)
        self.pages.release(sequence.windows)
        sequence.load, sequence.windows = None, []
        self._publish(sequence, arrived)

    def _publish(self, sequence: Sequence, count: int) -> None:
        done = range(sequence.computed, sequence.computed + count)
        self.pages.publish(sequence.root, sequence.pages, sequence.tokens, done)
        sequence.computed = done.stop
        self._windows.publish(sequence, done.start)
        if self._tiers:
            self._tiers.save_pages(sequence, self._windows.is_kept)
        self._windows.slide(sequence)

    def _end_turn(self, sequence: Sequence, last: list[Snapshot]) -> None:
        """The next turn resumes after the history or after the reply, as its client chooses."""
        if self.slots.size or self.sliding.pages:
            windows = self._windows.before(sequence, [*sequence.landmarks, sequence.computed])
            self._turns.end(sequence, frozenset([*windows, *sequence.snapshots, *last]))
        if sequence.finish_reason == "tool_calls":
            windows = self._windows.before(sequence, [sequence.history, sequence.computed])
            self.pages.protect([*sequence.pages, *windows])
            self.slots.protect(last + sequence.snapshots[-1:])

    def _copy_pages(self, sources: list[int], targets: list[int]) -> None:
        if self._tiers:
            self._tiers.saver.finish(Location(targets))
        self._storage.copy_pages(sources, targets)

    def _evicted(self, block: Block) -> None:
        if isinstance(block, Page):
            self.slots.forget(block)
            self._turns.forget(block)
        if self._tiers:
            self._tiers.save_evicted(block)

    def _snapshot_evicted(self, snapshot: Snapshot) -> None:
        if self._tiers:
            self._tiers.save_evicted(snapshot)

    def _before_state_write(self, slot: int) -> None:
        if self._tiers:
            self._tiers.saver.finish(Location(slot=slot))

    def _snapshot_marks(self, sequence: Sequence) -> set[int]:
        """A state in the lower tiers can resume only where a page ends."""
        marks = sequence.landmarks
        return {mark - mark % PAGE_SIZE for mark in marks} if self._tiers else marks

    def _take_snapshot(self, sequence: Sequence) -> None:
        if snapshot := self._save_state(sequence, give_up=False):
            sequence.snapshots.append(snapshot)
            if self._tiers:
                self._tiers.save_state(sequence, snapshot)

    def _save_state(self, sequence: Sequence, give_up: bool) -> Snapshot | None:
        if sequence.state is None:
            return None
        depth, giver = sequence.absorbed // PAGE_SIZE, sequence.id if give_up else None
        page = sequence.pages[depth - 1] if depth else sequence.root
        tail = sequence.tokens.between(depth * PAGE_SIZE, sequence.computed)
        return self.slots.save(Snapshot(sequence.state, page, sequence.absorbed, tail, giver))
