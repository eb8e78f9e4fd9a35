"""A model of what each page and each state slot holds, with the real planner and cache over it."""

from concurrent import futures

import numpy as np

from logits.tokens import Tokens
from runtime.batch import MOST_REVOCABLE, PAGE_SIZE, Limits
from runtime.network import CostShares
from runtime.paging import Sliding
from scheduler.cache import Cache
from scheduler.costs import StepCosts
from scheduler.planner import Planner
from scheduler.sequence import Sequence
from scheduler.tiers.tiers import Tiers

NO_WINDOWS = Sliding()
SLOW_DEVICE = StepCosts(CostShares(), 1e-2, 1e-3)
CONTENTS = {}  # of all that has been copied out of any world, by its hash


class Transfers:
    """A page or a state is eight bytes: the hash of its contents."""

    def __init__(self, world):
        self.world, self.before_copy = world, lambda: None

    def size(self, location):
        return 8 * (len(location.pages) + (location.slot is not None and self.world.slots > 0))

    def fence(self):
        return None

    def read(self, location, fence):
        self.before_copy()
        parts = [tuple(self.world.places[page]) for page in location.pages]
        parts += [] if location.slot is None else [self.world.states[location.slot]]
        CONTENTS.update({hash(part): part for part in parts})
        return np.array([hash(part) for part in parts]).view(np.uint8)

    def write(self, location, data, fence):
        self.before_copy()
        parts = [CONTENTS[number] for number in data.view(np.int64).tolist()]
        for page, part in zip(location.pages, parts, strict=False):
            self.world.places[page] = list(part)
        if location.slot is not None:
            self.world.states[location.slot] = parts[-1]


def page_id(span, table, index):
    if not table:
        return span.pages[index]
    assert index >= span.first_window
    return span.window_pages[index - span.first_window, table - 1]


class World:
    """Each token's place holds the tenant and the whole text up to it, as real keys depend on it.
    A state holds the text that it has taken in, and then the tokens that wait in its ring.
    """

    def __init__(
        self,
        pages=6,
        max_rows=24,
        sequences=4,
        slots=0,
        revocable=MOST_REVOCABLE,
        asynchronous=False,
        sliding=NO_WINDOWS,
        stores=(),
    ):
        self.pages, self.slots, self.most_revocable = pages, slots, revocable
        self.places = [[None] * PAGE_SIZE for _ in range(pages)]
        self.states = [None] * slots
        self.asynchronous, self.sliding = asynchronous, sliding
        costs = StepCosts(CostShares(), 1e-3, 1e-4)
        self.transfers = Transfers(self)
        self.tiers = Tiers(stores, self.transfers, b"", sliding, SLOW_DEVICE) if stores else None
        self.cache = Cache(self, self.tiers)
        self.limits = Limits(max_rows, 14, sequences)
        self.planner = Planner(self.cache, costs, self.limits)
        self.lengths = {}  # of each live sequence, when it will be finished
        self.tenants, self.reasons = {}, {}
        self.rows = self.rollbacks = 0

    def copy_pages(self, sources, targets):
        for target, copy in zip(targets, [list(self.places[id_]) for id_ in sources], strict=True):
            self.places[target] = copy

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def add(self, tokens, new_tokens, tenant="", uncached=False, request=None, calls=False):
        number, root = len(self.tenants), self.cache.pages.root(tenant)
        sequence = Sequence(
            number, Tokens(list(tokens)), root, uncached, tenant, request or -number, tenant
        )
        self.reasons[sequence] = "tool_calls" if calls else "stop"
        self.lengths[sequence] = len(tokens) + new_tokens
        self.tenants[sequence] = tenant
        self.planner.add(sequence)
        return sequence

    def remove(self, sequence):
        self.planner.remove(sequence)
        del self.lengths[sequence]

    def step(self, wrong_guesses=0):
        plan = self.planner.plan()
        loads = [sequence.load.future for sequence in self.planner.running if sequence.load]
        assert plan or loads or not self.lengths
        if not plan:
            futures.wait(loads, 0.05)
        assert sum(plan.values()) <= self.limits.rows
        assert sum(s.outputs(count) for s, count in plan.items()) <= self.limits.outputs
        for sequence, count in plan.items():
            room = (
                self.cache.draft_room(sequence, wrong_guesses) if count == sequence.pending else 0
            )
            assert room >= 0
            draft = [9] * room if self.cache.reserve(sequence, room) else []
            self.compute(sequence, self.cache.span(sequence, count, draft))
        for sequence, count in plan.items():
            self.rows += count
            self.cache.advance(sequence, count)
            text = self.text(sequence)
            if not sequence.pending:
                sequence.tokens.append((sum(text) + self.rollbacks) % 2)
                if len(sequence.tokens) >= self.lengths[sequence]:
                    sequence.finish_reason = self.reasons[sequence]
                    self.remove(sequence)
        return plan

    def compute(self, sequence, span):
        assert list(span.pages) == [page.id for page in sequence.pages]
        tenant, before = self.tenants[sequence], self.text(sequence)[: span.start]
        text = before + bytes(span.tokens)
        for table in range(1 + self.sliding.pages):
            first = max(span.start + 1 - self.sliding.window, 0) if table else 0
            for at in range(first, len(text)):
                index, offset = divmod(at, PAGE_SIZE)
                page = self.places[page_id(span, table, index)]
                if at >= span.start:
                    page[offset] = tenant, table, text[: at + 1]
                assert page[offset] == (tenant, table, text[: at + 1])
        if self.slots:
            owner, taken, ring = self.states[span.state] if span.start else (tenant, b"", b"")
            assert (owner, taken + ring[: span.replayed]) == (tenant, before)
            absorbed = len(text) - span.revocable
            assert len(taken) <= absorbed and span.revocable <= self.most_revocable
            self.states[span.state] = tenant, text[:absorbed], text[absorbed:]

    def text(self, sequence):
        return bytes(sequence.tokens.between(0, len(sequence.tokens)))

    def drain(self):
        for _ in range(200 * len(self.lengths)):
            self.step()
        assert not self.lengths, "a sequence starved"
