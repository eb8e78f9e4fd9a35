"""Decides which tokens of which sequences the next step computes. It holds no tensors."""

from bisect import insort
from collections import Counter
from operator import attrgetter

from runtime.batch import PAGE_SIZE, Limits
from scheduler.cache import Cache
from scheduler.costs import StepCosts
from scheduler.fairness import Shares
from scheduler.pages import Block, Page
from scheduler.sequence import Sequence

# How long a step may take: streams wait for it, and so do arrivals and aborts.
STREAMING_STEP = 0.115  # a token may show no text, and two steps must take under 0.25 s
QUIET_STEP = 0.5
OLDEST_SHARE = 0.25  # of a step's prompt work, so that short prompts cannot starve a long one
OVERTAKING_SHARE = 1 / 16  # of the pages, for sequences that pass one that does not fit yet
WORTH_WAITING = 8  # shared tokens that another sequence is about to compute

_by_age = attrgetter("id")
_by_pending = attrgetter("pending")
Plan = dict[Sequence, int]  # how many tokens of each


class Planner:
    """Both lists are oldest first. A waiting sequence holds no pages; a running one has pages for
    all its tokens. The oldest that runs is never preempted, and the pool can hold it, so it ends.
    """

    def __init__(self, cache: Cache, costs: StepCosts, limits: Limits) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._cache = cache
        self._costs = costs
        self._limits = limits

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_by_age)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._cache.release(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """It will take back from the cache whatever is still there, and recompute the rest."""
        self.remove(sequence)
        self.add(sequence)

    def plan(self) -> Plan:
        """It is empty if every sequence that runs is still loading."""
        for sequence in list(self.running):
            if (
                (load := sequence.load)
                and load.is_over
                and not self._cache.end_load(sequence, load)
            ):
                self.requeue(sequence)
        if not self._grow_running():
            self._admit()
        ready = [sequence for sequence in self.running if not sequence.load]
        plan = {sequence: 1 for sequence in ready if sequence.pending == 1}
        self._add_prompts(plan, [sequence for sequence in ready if sequence.pending > 1])
        return plan

    def spare_rows(self, plan: Plan) -> int:
        """How many more rows with logits the step can take."""
        outputs = sum(sequence.outputs(count) for sequence, count in plan.items())
        return min(self._limits.rows - sum(plan.values()), self._limits.outputs - outputs)

    def _grow_running(self) -> bool:
        """Whether anything had to be preempted."""
        before = self.preemptions
        for sequence in list(self.running):
            while sequence.pages and not self._cache.reserve(sequence, 0):
                self._preempt(Shares(self.running).first_to_yield())
        return self.preemptions > before

    def _admit(self) -> None:
        refused: set[str] = set()  # keys that can have no more slots
        blocked: Sequence | None = None  # the first for which there are too few pages
        for sequence in Shares(self.running).in_turn(self.waiting):
            if sequence.owner in refused or _is_following(sequence):
                continue
            if blocked and not self._may_overtake(sequence, blocked):
                continue
            is_full = len(self.running) >= self._limits.sequences
            if is_full and not Shares(self.running).displaced_by(sequence):
                refused.add(sequence.owner)
            elif not self._start(sequence) and not sequence.leader:
                if blocked:
                    return
                blocked = sequence

    def _may_overtake(self, sequence: Sequence, blocked: Sequence) -> bool:
        """A small sequence may start before `blocked`, while `blocked` must wait for older ones
        anyway. If every sequence could, `blocked` might never find room.
        """
        passing = [sequence, *(other for other in self.running if other.id > blocked.id)]
        pages = sum(self._cache.sliding.pages_to_run(len(each.tokens)) for each in passing)
        is_small = pages <= OVERTAKING_SHARE * self._cache.pages.size
        return is_small and bool(self.running) and self.running[0].id < blocked.id

    def _start(self, sequence: Sequence) -> bool:
        """Whether it now runs. If not, it lacks pages or has a leader to wait for."""
        if sequence.leader:
            self._cache.follow(sequence, *sequence.leader)
        hit = self._cache.find(sequence)
        sequence.leader = self._leader(sequence, max(hit.matched, hit.cached + WORTH_WAITING))
        if sequence.leader:
            return False
        missing = self._cache.shortfall(sequence, hit)
        if not self._make_room(sequence, missing, shared=hit.path[: hit.cached // PAGE_SIZE]):
            return False
        self._cache.start(sequence, hit)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_by_age)
        return True

    def _make_room(self, sequence: Sequence, missing: int, shared: list[Page]) -> bool:
        """Preempts those with more than their share, but only if that frees a slot and the
        `missing` pages. Freeing one of the `shared` pages gains nothing.
        """
        staying, leaving, released = list(self.running), [], Counter[Block]()
        while missing > 0 or len(staying) >= self._limits.sequences:
            if not (displaced := Shares(staying).displaced_by(sequence)):
                return False
            staying.remove(displaced)
            leaving.append(displaced)
            released.update(set(displaced.blocks).difference(shared))
            missing -= sum(len(own.ids) for own in displaced.blocks if released[own] == own.users)
        for displaced in leaving:
            self._preempt(displaced)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.requeue(sequence)
        self.preemptions += 1

    def _leader(self, sequence: Sequence, least: int) -> tuple[Sequence, int] | None:
        """Another sequence that is about to compute at least this much of its start."""
        if least > sequence.reusable:
            return None
        # Comparing a few tokens rules most sequences out, however long they are.
        sample = least - WORTH_WAITING, least
        for other in self.running:
            is_behind = other.root is sequence.root and other.computed < least
            if is_behind and other.tokens.between(*sample) == sequence.tokens.between(*sample):
                shared = min(sequence.tokens.shared_with(other.tokens), sequence.reusable)
                if shared >= least:
                    other.landmarks.add(shared)
                    return other, shared
        return None

    def _add_prompts(self, plan: Plan, prompts: list[Sequence]) -> None:
        """Fills the step's time with chunks of prompts, shortest first."""
        costs = self._costs
        streams = sum(costs.work(sequence.computed, 1, 1) for sequence in plan)
        # On a slow device a step must be longer, or reading the weights would be all that it does.
        if plan:
            seconds = max(STREAMING_STEP, 2 * costs.seconds(streams), costs.reading())
        else:
            seconds = max(QUIET_STEP, 2 * costs.reading())
        work, rows = seconds / costs.per_row - streams, self._limits.rows - len(plan)
        scored = self._limits.outputs - self._limits.sequences  # for prompts that want logprobs
        turns = [(sequence, OLDEST_SHARE) for sequence in prompts[:1]]
        shortest_first = Shares(()).in_turn(sorted(prompts, key=_by_pending), _by_pending)
        turns += [(sequence, 1) for sequence in shortest_first]
        for sequence, share in turns:
            done = plan.get(sequence, 0)
            start = sequence.computed + done
            count = min(costs.rows_within(start, work * share), int(rows * share))
            count = self._cache.fit(sequence, done + max(count, share < 1)) - done
            if sequence.uncached:
                count = min(count, scored)
                scored -= max(count, 0)
            if count > 0:
                plan[sequence] = done + count
                work, rows = work - costs.work(start, count, 0), rows - count


def _is_following(sequence: Sequence) -> bool:
    """Whether its leader has yet to compute what they share."""
    if not sequence.leader:
        return False
    leader, shared = sequence.leader
    return bool(leader.pages) and leader.computed < min(shared, len(leader.tokens))
