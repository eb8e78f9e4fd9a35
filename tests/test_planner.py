"""The planner and the cache, against a model of what each page and each state slot holds."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from logits.tokens import Tokens
from runtime.batch import MOST_REVOCABLE, PAGE_SIZE, Limits
from runtime.network import CostShares
from scheduler.cache import Cache
from scheduler.costs import StepCosts
from scheduler.planner import Planner
from scheduler.sequence import Sequence

POOL = 6


class World:
    """Each token's place holds the tenant and the whole text up to it, as real keys depend on it.
    A state holds the text that it has taken in, and then the tokens that wait in its ring.
    """

    def __init__(
        self,
        pages=POOL,
        max_rows=24,
        sequences=4,
        slots=0,
        revocable=MOST_REVOCABLE,
        asynchronous=False,
    ):
        self.pages, self.slots, self.most_revocable = pages, slots, revocable
        self.places = [[None] * PAGE_SIZE for _ in range(pages)]
        self.states = [None] * slots
        self.asynchronous = asynchronous
        self.cache = Cache(self)
        self.limits = Limits(max_rows, 14, sequences)
        self.planner = Planner(self.cache, StepCosts(CostShares(), 1e-3, 1e-4), self.limits)
        self.lengths = {}  # of each live sequence, when it will be finished
        self.tenants = {}
        self.rows = 0

    def copy_page(self, source, target):
        self.places[target] = list(self.places[source])

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def add(self, tokens, new_tokens, tenant="", uncached=False, request=None):
        number, root = len(self.tenants), self.cache.pages.root(tenant)
        sequence = Sequence(
            number, Tokens(list(tokens)), root, uncached, tenant, request or -number
        )
        self.lengths[sequence] = len(tokens) + new_tokens
        self.tenants[sequence] = tenant
        self.planner.add(sequence)
        return sequence

    def remove(self, sequence):
        self.planner.remove(sequence)
        del self.lengths[sequence]

    def step(self, wrong_guesses=0):
        plan = self.planner.plan()
        assert plan or not self.lengths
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
            for at in range(sequence.computed):
                place = self.places[sequence.pages[at // PAGE_SIZE].id][at % PAGE_SIZE]
                assert place == (self.tenants[sequence], text[: at + 1])
            if not sequence.pending:
                sequence.tokens.append(sum(text) % 2)
                if len(sequence.tokens) >= self.lengths[sequence]:
                    self.remove(sequence)
        return plan

    def compute(self, sequence, span):
        assert list(span.pages) == [page.id for page in sequence.pages]
        tenant, before = self.tenants[sequence], self.text(sequence)[: span.start]
        text = before + bytes(span.tokens)
        for at in range(span.start, len(text)):
            self.places[span.pages[at // PAGE_SIZE]][at % PAGE_SIZE] = tenant, text[: at + 1]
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


class Machine(RuleBasedStateMachine):
    world = None

    @initialize(state=st.sampled_from([(0, 0), (5, MOST_REVOCABLE), (9, MOST_REVOCABLE), (5, 0)]))
    def start(self, state):
        self.world = World(slots=state[0], revocable=state[1], asynchronous=state[0] == 9)

    @rule(
        shared=st.integers(1, 100),
        own=st.lists(st.integers(0, 1), max_size=20),
        new=st.integers(1, 70),
        tenant=st.sampled_from("aab"),
        uncached=st.sampled_from([False, False, True]),
        choices=st.sampled_from([1, 1, 2, 5]),
    )
    def arrive(self, shared, own, new, tenant, uncached, choices):
        request = len(self.world.tenants) + 1
        for _ in range(choices):
            self.world.add([1] * shared + own, new, tenant, uncached, request)

    @precondition(lambda self: self.world.lengths)
    @rule(choice=st.randoms(), requeue=st.booleans())
    def abort_or_rewind(self, choice, requeue):
        sequence = choice.choice(list(self.world.lengths))
        if requeue:
            sequence.tokens.roll_back(min(len(sequence.tokens.written), choice.randint(0, 3)))
            self.world.planner.requeue(sequence)
        else:
            self.world.remove(sequence)

    @rule(steps=st.integers(1, 30), wrong_guesses=st.sampled_from([0, 2, 24]))
    def run(self, steps, wrong_guesses):
        for _ in range(steps):
            self.world.step(wrong_guesses)

    @invariant()
    def every_page_is_accounted_for(self):
        held = [page for sequence in self.world.planner.running for page in sequence.pages]
        assert all(page.users == held.count(page) for page in held)
        assert (
            len({page.id for page in held})
            == len(set(held))
            == POOL - self.world.cache.pages.available
        )
        assert not any(sequence.pages for sequence in self.world.planner.waiting)

    @invariant()
    def every_slot_is_accounted_for(self):
        slots = self.world.cache.slots
        live = [s.state for s in self.world.planner.running if s.state is not None]
        saved = [snapshot.slot for own in slots._by_page.values() for snapshot in own]
        assert sorted(live + saved + slots._free) == list(range(slots.size))

    def teardown(self):
        if self.world:
            self.world.drain()
            assert self.world.cache.pages.available == POOL


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=160, stateful_step_count=30)


@pytest.mark.parametrize("slots", [0, 6])
def test_requests_that_arrive_together_compute_their_prefix_once(slots):
    world = World(pages=40, slots=slots)
    for index in range(4):
        world.add([1] * 200 + [index + 2] * 10, 1)
    world.drain()
    assert world.rows == 200 + 4 * 10


def test_the_cache_covers_generated_tokens_and_is_exact_to_the_token():
    world = World()
    first = world.add([1] * 40, 13)
    world.drain()
    second, stranger = (
        world.add([*world.text(first), 5, 5], 1),
        world.add(world.text(first), 1, "other"),
    )
    world.drain()
    assert (second.cached, stranger.cached) == (52, 0)


def test_every_turn_of_agents_with_state_resumes_from_the_last_one():
    world = World(pages=200, max_rows=100, slots=16)
    histories, opener = [[1] * 90 + [agent + 2] * 30 for agent in range(4)], [7, 7, 7, 8]
    for turn in range(5):
        sequences = [world.add(history + opener, 40) for history in histories]
        for sequence, history in zip(sequences, histories, strict=True):
            sequence.landmarks.add(len(history))
        world.drain()
        for agent, (sequence, history) in enumerate(zip(sequences, histories, strict=True)):
            reply = sequence.tokens.written
            if turn:
                assert sequence.cached >= len(history) - (21 if agent % 2 else 61)
            # Some clients send a reply back as it was, and others without its thought.
            history += (opener + reply if agent % 2 else [7, 7, 7, *reply[3:]]) + [6] * 20


@pytest.mark.parametrize("asynchronous", [False, True])
def test_rolling_back_the_newest_token_costs_a_model_with_state_one_row(asynchronous):
    world = World(pages=20, slots=6, asynchronous=asynchronous)
    sequence = world.add([1] * 10, 60)
    for _ in range(50):
        world.step()
    if asynchronous:  # The next pass has started by the time that the token is parsed.
        world.compute(sequence, world.cache.span(sequence, world.planner.plan()[sequence], []))
    sequence.tokens.roll_back(1)
    world.planner.requeue(sequence)
    assert world.step() == {sequence: 1}


def test_a_sequence_that_is_often_requeued_keeps_one_slot():
    world = World(pages=20, slots=6)
    earlier = world.add([2] * 50, 1)
    world.drain()
    restless = world.add([1] * 10, 40)
    for _ in range(30):
        world.step()
        world.planner.requeue(restless)
    world.drain()
    later = world.add(world.text(earlier), 1)
    world.drain()
    assert (later.cached, world.rows) == (50, 50 + 49 + 1)


def test_a_waiting_sequence_is_not_matched_again_at_each_step(monkeypatch):
    world = World(pages=40, max_rows=400)
    world.add([1] * 640 + [2] * 300, 30)
    world.step(), world.step(), world.step()
    blocked, read = world.add([1] * 640 + [3] * 600, 1), []
    world.step()
    between = blocked.tokens.between
    monkeypatch.setattr(blocked.tokens, "between", lambda a, b: read.append(b - a) or between(a, b))
    world.step()
    assert blocked in world.planner.waiting
    assert sum(read) <= 2 * PAGE_SIZE


def test_a_step_of_many_rows_reads_more_experts():
    costs = StepCosts(CostShares(experts=0.5, chosen=1 / 8), floor=0.01, per_row=1e-5)
    assert costs.reading(1) == pytest.approx(0.01)
    assert costs.reading(2) == pytest.approx(0.005 + 0.005 * 15 / 8)
    assert costs.reading() == pytest.approx(0.045)


def test_a_short_prompt_overtakes_a_long_one_which_still_finishes():
    world = World(pages=60)
    long = world.add([1] * 1000, 1)
    world.step()
    short = world.add([2] * 10, 1)
    assert world.step()[short] == 10
    for index in range(300):  # short prompts keep coming faster than they can be served
        world.add([3 + index % 200] * 30, 1, str(index))
        world.step()
    assert long not in world.lengths


def test_slots_are_shared_between_keys_and_then_between_a_keys_requests():
    world = World(pages=60, sequences=8)
    for request, key, expected in ((1, "a", [8]), (2, "a", [4, 4]), (3, "b", [2, 2, 4])):
        for _ in range(10):
            world.add([request], 30, key, request=request)
        world.step()
        world.step()
        running = [sequence.request for sequence in world.planner.running]
        assert [running.count(number) for number in range(1, request + 1)] == expected
    world.drain()


def test_small_prompts_pass_one_that_does_not_fit_yet_but_cannot_starve_it():
    world = World(pages=32, max_rows=400)
    world.add([1] * 600, 40)
    world.step()
    large, small = world.add([2] * 1000, 1), world.add([3] * 10, 1)
    for _ in range(3):
        world.step()
    assert small not in world.lengths
    assert large in world.planner.waiting
    for index in range(100):
        world.add([4 + index] * 10, 9)
        world.step()
    assert large not in world.lengths


def test_nothing_is_preempted_for_a_prompt_that_would_still_not_fit():
    world = World(pages=64, max_rows=400)
    world.add([1] * 900, 30, "a")
    world.step()
    world.add([2] * 1500, 1, "b")
    world.add([3] * 10, 20, "a")
    world.drain()
    assert world.planner.preemptions == 0


def test_step_costs_are_learned():
    costs = StepCosts(CostShares(), floor=0.1, per_row=0.0001)
    for work in [1, 300] * 150:
        costs.observe(work, max(0.02, 0.003 * work))
    assert abs(costs.floor / 0.02 - 1) < 0.1
    assert abs(costs.per_row / 0.003 - 1) < 0.1
