import pytest

from benchmarks.loops import held_out, tuning
from benchmarks.loops.scenario import Scenario, history
from server.conversation import Message
from server.loops import find_loop


@pytest.mark.parametrize("scenario", tuning.SCENARIOS + held_out.SCENARIOS, ids=lambda s: s.name)
def test_model_labelled_histories(scenario):
    for length in scenario.lengths:
        assert bool(find_loop(history(scenario, length))) == scenario.is_loop, length


@pytest.mark.parametrize("period", range(1, 7))
def test_cycles_of_one_to_five_rounds_are_flagged_at_their_third_time(period):
    scenario = Scenario("", True, "Go.", lambda i: ("step", {"n": i % period}, "ok"), ())
    assert not find_loop(history(scenario, 3 * period - 1))
    assert bool(find_loop(history(scenario, 3 * period))) == (period <= 5)


def test_a_user_message_starts_the_count_again():
    looping = history(tuning.SCENARIOS[0], 5)
    assert "(ls)" in find_loop(looping)
    assert not find_loop([*looping, Message("user", "Once more."), *looping[1:5]])


def test_a_named_polling_tool_gets_ten_rounds():
    assert [bool(find_loop(history(tuning.SCENARIOS[0], n), ["ls"])) for n in (9, 10)] == [
        False,
        True,
    ]
