"""The planner and the page pool against a model of what each page holds."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from runtime.batch import PAGE_SIZE, Limits
from scheduler.costs import StepCosts
from scheduler.pages import PagePool
from scheduler.planner import Planner
from scheduler.sequence import Sequence

POOL = 6


class World:
    """A slot holds the tenant and the whole text up to its token, as real keys depend on it."""

    def __init__(self, pages=POOL, max_rows=24):
        self.slots = [[None] * PAGE_SIZE for _ in range(pages)]
        self.pool = PagePool(pages, lambda a, b: self.slots.__setitem__(b, list(self.slots[a])))
        self.limits = Limits(max_rows, 14, 4)
        self.planner = Planner(self.pool, StepCosts(0, 0, 1e-3, 1e-4), self.limits)
        self.lengths = {}  # of each live sequence, when it will be finished
        self.tenants = {}
        self.rows = 0

    def add(self, tokens, new_tokens, tenant="", uncached=False, request=None):
        number, root = len(self.tenants), self.pool.root(tenant)
        sequence = Sequence(number, list(tokens), root, uncached, tenant, request or -number)
        self.lengths[sequence] = len(tokens) + new_tokens
        self.tenants[sequence] = tenant
        self.planner.add(sequence)
        return sequence

    def remove(self, sequence):
        self.planner.remove(sequence)
        del self.lengths[sequence]

    def step(self):
        plan = self.planner.plan()
        assert plan or not self.lengths
        assert sum(plan.values()) <= self.limits.rows
        assert sum(s.outputs(count) for s, count in plan.items()) <= self.limits.outputs
        assert all(list(s.page_ids()) == [page.id for page in s.pages] for s in plan)
        for sequence, count in plan.items():
            for at in range(sequence.computed, sequence.computed + count):
                self.slots[sequence.pages[at // PAGE_SIZE].id][at % PAGE_SIZE] = self.expected(
                    sequence, at
                )
        for sequence, count in plan.items():
            self.rows += count
            self.planner.advance(sequence, count)
            for at in range(sequence.computed):
                assert self.slots[sequence.pages[at // PAGE_SIZE].id][
                    at % PAGE_SIZE
                ] == self.expected(sequence, at)
            if not sequence.pending:
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) >= self.lengths[sequence]:
                    self.remove(sequence)
        return plan

    def expected(self, sequence, at):
        return self.tenants[sequence], bytes(sequence.tokens[: at + 1])

    def drain(self):
        for _ in range(200 * len(self.lengths)):
            self.step()
        assert not self.lengths, "a sequence starved"


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()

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
            del sequence.tokens[max(1, len(sequence.tokens) - 3) :]
            self.world.planner.requeue(sequence)
        else:
            self.world.remove(sequence)

    @rule(steps=st.integers(1, 30))
    def run(self, steps):
        for _ in range(steps):
            self.world.step()

    @invariant()
    def every_page_is_accounted_for(self):
        held = [page for sequence in self.world.planner.running for page in sequence.pages]
        assert all(page.users == held.count(page) for page in held)
        assert len({page.id for page in held}) == len(set(held)) == POOL - self.world.pool.available
        assert not any(sequence.pages for sequence in self.world.planner.waiting)

    def teardown(self):
        self.world.drain()
        assert self.world.pool.available == POOL


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=120, stateful_step_count=30)


def test_requests_that_arrive_together_compute_their_prefix_once():
    world = World(pages=40)
    for index in range(4):
        world.add([1] * 200 + [index + 2] * 10, 1)
    world.drain()
    assert world.rows == 200 + 4 * 10


def test_the_cache_covers_generated_tokens_and_is_exact_to_the_token():
    world = World()
    first = world.add([1] * 40, 13)
    world.drain()
    second, stranger = world.add([*first.tokens, 5, 5], 1), world.add(first.tokens, 1, "other")
    world.drain()
    assert (second.cached, stranger.cached) == (52, 0)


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
    world = World(pages=60)
    world.planner = Planner(world.pool, StepCosts(0, 0, 1e-3, 1e-4), Limits(24, 14, 8))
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
    costs = StepCosts(0, 0, floor=0.1, per_row=0.0001)
    for work in [1, 300] * 150:
        costs.observe(work, max(0.02, 0.003 * work))
    assert abs(costs.floor / 0.02 - 1) < 0.1
    assert abs(costs.per_row / 0.003 - 1) < 0.1
