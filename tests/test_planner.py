"""The planner and the cache, against a model of what each page and each state slot holds."""

import pytest

from runtime.batch import PAGE_SIZE
from runtime.network import CostShares
from runtime.paging import Sliding
from scheduler.costs import StepCosts
from scheduler.tiers.disk import DiskStore
from scheduler.tiers.store import HostStore
from tests.world import World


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
            sequence.history = len(history)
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


WINDOWS = Sliding(window=100, pages=10)


def test_a_long_sequence_holds_only_its_window_and_its_next_turn_is_a_hit():
    world = World(WINDOWS.pages_to_run(3000), max_rows=1000, sliding=WINDOWS)
    assert world.pages < 3000 / PAGE_SIZE * 3
    history, opener = [1] * 2000, [7, 7, 8]
    for turn in range(3):
        sequence = world.add(history + opener, 20)
        sequence.history = len(history)
        world.drain()
        assert sequence.cached == [0, 2022, 2122 + 2][turn]
        # The first reply is sent back as it was, and the second without its thought.
        history += ([7, 7] if turn else opener + sequence.tokens.written[:-1]) + [6] * 100
    assert not world.planner.preemptions


def test_the_window_at_the_end_of_a_history_outlasts_those_of_a_long_reply():
    world = World(WINDOWS.pages_to_run(1500) + 40, max_rows=100, sliding=WINDOWS)
    first = world.add([1] * 700 + [7, 8], 700)
    first.history = 700
    while world.lengths:
        world.step()
    second = world.add([1] * 700 + [7, 9], 1)
    world.drain()
    assert second.cached == 701


def test_short_sequences_share_the_pages_that_one_long_one_would_take():
    world = World(WINDOWS.pages_to_run(8000), max_rows=400, sequences=14, sliding=WINDOWS)
    for index in range(14):
        world.add([index] * 40, 20)
    world.step()
    assert len(world.planner.running) == 14


@pytest.mark.parametrize(("slots", "sliding"), [(0, Sliding()), (8, Sliding()), (0, WINDOWS)])
@pytest.mark.parametrize("is_abandoned", [False, True])
def test_a_session_that_waits_for_a_tool_outlasts_a_burst_of_one_off_prompts(
    slots, sliding, is_abandoned, monkeypatch
):
    if is_abandoned:
        monkeypatch.setattr("scheduler.eviction.PROTECTED_SECONDS", -1)
    world = World(sliding.pages_to_run(600) * 2, 400, sequences=2, slots=slots, sliding=sliding)
    system = [1] * 64
    first = world.add(system + [2] * 400, 10, calls=True)
    first.history = 460
    world.drain()
    for index in range(20):
        world.add(system + [3 + index] * 100, 2)
    world.drain()
    second = world.add([*world.text(first), 6], 1)
    world.drain()
    assert second.cached <= 64 if is_abandoned else second.cached == 473


def test_waiting_sessions_leave_room_to_cache_other_prompts():
    world = World(pages=64, max_rows=400)
    for index in range(10):
        world.add([index] * 300, 2, calls=True)
        world.drain()
    for prompt in ([20] * 100, [21] * 100, [20] * 100):
        last = world.add(prompt, 1)
        world.drain()
    assert last.cached == 99


def test_a_page_that_was_rolled_back_is_saved_again_under_its_new_tokens(tmp_path):
    world = World(stores=[DiskStore(tmp_path, 10_000)])
    sequence = world.add([1] * 20, 30)
    while len(sequence.tokens) < PAGE_SIZE + 2:
        world.step()
    sequence.tokens.roll_back(4)
    world.rollbacks += 1
    world.planner.requeue(sequence)
    world.drain()
    world.tiers.close()
    restarted = World(stores=[DiskStore(tmp_path, 10_000)])
    again = restarted.add(world.text(sequence), 1)
    restarted.drain()
    restarted.tiers.close()
    assert again.cached == PAGE_SIZE


def take_turn(world, history, calls=True):
    sequence = world.add([*history, 7, 8], 5, calls=calls)
    sequence.history = len(history)
    world.drain()
    return sequence.cached


@pytest.mark.parametrize(("slots", "sliding"), [(12, Sliding()), (0, WINDOWS)])
@pytest.mark.parametrize("calls", [False, True])
def test_a_busy_sessions_old_turns_do_not_flush_a_quiet_one(slots, sliding, calls):
    world = World(500, max_rows=64, sequences=2, slots=slots, sliding=sliding)
    quiet = [1] * 400
    take_turn(world, quiet, calls)
    for turn in range(1, 14):
        assert take_turn(world, [2] * 70 * turn) >= 70 * (turn - 1)
    assert take_turn(world, [2] * 70 * 12 + [3]) >= 70 * 12, "the last message may be edited"
    assert take_turn(world, [*quiet, 6]) == 400


def test_a_prompt_does_not_evict_a_waiting_session_to_make_its_chunks_larger():
    world = World(2 * WINDOWS.pages_to_run(600), max_rows=1000, sliding=WINDOWS)
    take_turn(world, [1] * 600)
    take_turn(world, [2] * 600, calls=False)
    assert take_turn(world, [1] * 601) == 600


@pytest.mark.parametrize("slots", [0, 8])
def test_host_memory_adds_to_the_device_even_if_it_is_smaller(slots):
    world = World(50, max_rows=400, sequences=1, slots=slots, stores=[HostStore(8 * 45)])
    for turn in range(3):
        cached = [take_turn(world, [agent] * 320 + [9] * turn) for agent in range(6)]
        assert not turn or min(cached) >= 320
    assert world.cache.loaded_tokens


def test_a_preempted_sequence_gets_its_window_back_from_host_memory():
    world = World(WINDOWS.pages_to_run(900), 400, sliding=WINDOWS, stores=[HostStore(10_000)])
    for index in range(3):
        world.add([index] * 100, 500)
    while world.lengths:
        world.step()
    assert world.planner.preemptions
    assert world.rows < 3 * 600 + world.planner.preemptions * PAGE_SIZE
