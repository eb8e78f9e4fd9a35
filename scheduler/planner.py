"""Decides which tokens of which sequences the next step computes. It holds no tensors."""

from bisect import insort
from operator import attrgetter

from runtime.batch import Limits
from scheduler.costs import StepCosts
from scheduler.pages import PagePool, pages_for
from scheduler.sequence import Sequence
from scheduler.snapshots import Snapshots

# How long a step may take: streams wait for it, and so do arrivals and aborts.
STREAMING_STEP = 0.115  # a token may show no text, and two steps must take under 0.25 s
QUIET_STEP = 0.5
OLDEST_SHARE = 0.25  # of a step's prompt work, so that short prompts cannot starve a long one
WORTH_WAITING = 8  # shared tokens that another sequence is about to compute

_by_age = attrgetter("id")
Plan = dict[Sequence, int]  # how many tokens of each


class Planner:
    """Both lists are oldest first. A waiting sequence holds no pages; a running one has pages for
    all its tokens. The oldest is never preempted, and the pool can hold it, so it always ends.
    """

    def __init__(
        self,
        pool: PagePool,
        costs: StepCosts,
        limits: Limits,
        snapshots: Snapshots | None = None,
    ) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._pool = pool
        self._costs = costs
        self._limits = limits
        self._snapshots = snapshots

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_by_age)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._save_state(sequence)
        self._pool.release(sequence.pages)
        sequence.restart()

    def requeue(self, sequence: Sequence) -> None:
        """It will take back from the cache whatever is still there, and recompute the rest."""
        self.remove(sequence)
        self.add(sequence)

    def plan(self) -> Plan:
        if not self._grow_running():
            self._admit()
        plan = {sequence: 1 for sequence in self.running if sequence.pending == 1}
        self._add_prompts(plan, [sequence for sequence in self.running if sequence.pending > 1])
        return plan

    def spare_rows(self, plan: Plan) -> int:
        """How many more rows with logits the step can take."""
        outputs = sum(sequence.outputs(count) for sequence, count in plan.items())
        return min(self._limits.rows - sum(plan.values()), self._limits.outputs - outputs)

    def reserve(self, sequence: Sequence, extra: int) -> bool:
        """Pages for its tokens and `extra` more, if they can be had without preempting."""
        missing = pages_for(len(sequence.tokens) + extra) - len(sequence.pages)
        if missing > self._pool.available:
            return False
        sequence.pages += (self._pool.allocate() for _ in range(missing))
        return True

    def advance(self, sequence: Sequence, count: int) -> None:
        span = range(sequence.computed, sequence.computed + count)
        self._pool.publish(sequence.root, sequence.pages, sequence.tokens, span)
        sequence.computed = span.stop
        if sequence.computed in sequence.landmarks:
            self._save_state(sequence)

    def _save_state(self, sequence: Sequence) -> None:
        if self._snapshots and sequence.state and sequence.pending >= 0:
            self._snapshots.save(
                sequence.root, sequence.tokens[: sequence.computed], sequence.state
            )

    def _grow_running(self) -> bool:
        """Whether anything had to be preempted."""
        before = self.preemptions
        for sequence in list(self.running):
            while sequence.pages and not self.reserve(sequence, 0):
                self.requeue(self.running[-1])
                self.preemptions += 1
        return self.preemptions > before

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if len(self.running) >= self._limits.sequences:
                return
            reusable = [] if sequence.uncached else sequence.tokens[:-1]  # the last gives logits
            path, matched = self._pool.match(sequence.root, reusable)
            cached, state = matched, None
            if self._snapshots:
                cached, state = self._snapshots.latest(sequence.root, reusable[:matched])
            wanted = max(matched, cached + WORTH_WAITING)
            if wanted <= len(reusable) and self._is_coming(sequence, wanted):
                continue
            if not (pages := self._pool.claim(path, cached, len(sequence.tokens))):
                return  # those behind it wait too, or it might never find room
            sequence.pages, sequence.computed, sequence.state = (
                pages,
                cached,
                state and state.copy(),
            )
            sequence.landmarks.add(matched)  # where two prompts part, a third may too
            sequence.cached = cached if sequence.cached is None else sequence.cached
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_by_age)

    def _is_coming(self, sequence: Sequence, length: int) -> bool:
        """Whether another sequence is about to compute this much of its start."""
        return any(
            other.root is sequence.root
            and other.computed < length
            and other.tokens[:length] == sequence.tokens[:length]
            for other in self.running
        )

    def _add_prompts(self, plan: Plan, prompts: list[Sequence]) -> None:
        """Fills the step's time with chunks of prompts, shortest first."""
        costs = self._costs
        streams = sum(costs.work(sequence.computed, 1, 1) for sequence in plan)
        # On a slow device a step must be longer, or reading the weights would be all that it does.
        seconds = max(STREAMING_STEP if plan else QUIET_STEP, 2 * costs.seconds(streams))
        work, rows = seconds / costs.per_row - streams, self._limits.rows - len(plan)
        scored = self._limits.outputs - self._limits.sequences  # for prompts that want logprobs
        turns = [(sequence, OLDEST_SHARE) for sequence in prompts[:1]]
        turns += [(sequence, 1) for sequence in sorted(prompts, key=attrgetter("pending"))]
        for sequence, share in turns:
            done = plan.get(sequence, 0)
            start = sequence.computed + done
            count = min(costs.rows_within(start, work * share), int(rows * share))
            count = min(max(count, share < 1), sequence.stride - done)
            if sequence.uncached:
                count = min(count, scored)
                scored -= max(count, 0)
            if count > 0:
                plan[sequence] = done + count
                work, rows = work - costs.work(start, count, 0), rows - count
