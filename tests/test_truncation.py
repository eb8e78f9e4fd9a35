"""Where `truncation: "auto"` cuts a history. The tokenizer has one token for each byte."""

import random
from itertools import count, pairwise

import pytest

from parsers.schemas import Tool
from server import limits
from server.conversation import NO_PARAMETERS, Conversation, Message, PastCall
from server.errors import ApiError
from server.truncation.cut import Truncator
from tests.checkpoints import TEMPLATE
from tests.templates import FILES, Loaded, loaded

LIMIT = 6000
TOOLS = [Tool("read", "Reads a file.", NO_PARAMETERS)]
SYSTEM = Message("system", "Be brief.")
TASK = Message("user", "Fix the build.")


@pytest.fixture(scope="module")
def plain():
    return Loaded(TEMPLATE).renderer


def fit(renderer, messages, max_tokens=None, limit=LIMIT):
    conversation = Conversation(messages, TOOLS, truncate=True)
    return Truncator(renderer, {}, limit, "").fit(conversation, max_tokens)


def tool_round(number, size=100, thought=""):
    call = PastCall(f"call_{number}", "read", f'{{"file": {number}}}')
    result = Message("tool", f"result {number} " + "x " * (size // 2), call_id=call.id)
    return [Message("assistant", reasoning=thought, calls=(call,)), result]


def tool_rounds(rounds, size=100):
    return [message for number in range(rounds) for message in tool_round(number, size)]


def draw_turns(rng, turns):
    """Yields a session's history at each of its requests, with the task that is being worked on.
    No two of its messages are equal.
    """
    numbers = count()

    def text(most):
        return f"n{next(numbers)}n " + "x " * rng.randrange(most // 2)

    task = Message("user", text(300))
    history = [SYSTEM, task]
    for _ in range(turns):
        yield list(history), task
        if rng.random() < 0.15:
            task = Message("user", text(300))
            history += [Message("assistant", text(100), text(60)), task]
        else:
            ids = [f"call_{next(numbers)}" for _ in range(rng.choice([1, 1, 2]))]
            calls = tuple(PastCall(call_id, "read", "{}") for call_id in ids)
            if rng.random() < 0.1:
                history.append(Message("assistant", text(40), text(60)))
            history.append(Message("assistant", reasoning=text(60), calls=calls))
            history += [Message("tool", text(160), call_id=call_id) for call_id in ids]
            if rng.random() < 0.1:
                history.append(Message("user", text(60)))
        if rng.random() < 0.04:
            history.append(Message("system", text(40)))


@pytest.mark.parametrize("seed", range(12))
def test_drawn_sessions_fit_stay_whole_and_move_seldom(plain, seed):
    rng = random.Random(seed)
    max_tokens = rng.choice([None, 1, 700, 10**6])
    dropped_by_turn = []
    for history, task in draw_turns(rng, 80):
        fitted = fit(plain, history, max_tokens)
        kept = fitted.conversation.messages
        dropped = set(history) - set(kept)
        dropped_by_turn.append(dropped)
        assert kept == [message for message in history if message not in dropped]
        assert LIMIT - len(fitted.prompt.tokens) >= min(max_tokens or 900, 1800)
        assert bool(fitted.adjustments) == bool(dropped)
        assert not dropped & {task, history[-1], *(m for m in history if m.role == "system")}
        assert next(m for m in kept if m.role != "system").role == "user"
        calls = [call.id for message in kept for call in message.calls]
        assert calls == [message.call_id for message in kept if message.role == "tool"]
        for first, second in pairwise(history):
            if first.role == second.role == "assistant":
                assert (first in dropped) == (second in dropped)
    assert all(earlier <= later for earlier, later in pairwise(dropped_by_turn))
    moves = sum(earlier != later for earlier, later in pairwise(dropped_by_turn))
    assert 1 <= moves <= len(dropped_by_turn) // 4


@pytest.mark.parametrize("name", FILES)
def test_every_template_shows_what_stays(name):
    template = loaded(name)
    rounds = tool_rounds(40, size=600)
    late = Message("system", "Use tabs.")
    fitted = fit(template.renderer, [SYSTEM, TASK, *rounds[:2], late, *rounds[2:]], limit=12_000)
    text = template.text(fitted.conversation)
    assert all(words in text for words in ("Be brief.", "Use tabs.", TASK.content, "result 39 "))
    assert "result 0 " not in text


def test_a_history_that_fits_is_untouched(plain):
    history = [SYSTEM, TASK, *tool_rounds(3)]
    fitted = fit(plain, history)
    assert (fitted.conversation.messages, fitted.adjustments) == (history, [])


def test_a_late_result_keeps_its_call(plain):
    call, result = tool_round(999)
    for between in range(0, 24, 4):
        rounds = tool_rounds(30)
        history = [TASK, *rounds[: 60 - between], call, *rounds[60 - between :], result]
        assert call in fit(plain, history).conversation.messages


def test_a_remark_after_a_result_stays_with_its_task(plain):
    remark = Message("user", "Leave the tests alone.")
    kept = fit(plain, [TASK, *tool_round(999), remark, *tool_rounds(60)]).conversation.messages
    assert kept[:2] == [TASK, remark]


def test_a_history_of_user_messages_alone_is_cut(plain):
    history = [Message("user", f"Note {number}. " + "x " * 50) for number in range(200)]
    kept = fit(plain, history).conversation.messages
    assert 10 < len(kept) < 50
    assert kept == history[-len(kept) :]


def test_a_session_goes_on_after_a_result_that_could_never_fit(plain):
    history = [TASK, *tool_round(0), Message("assistant", calls=(PastCall("c", "read", "{}"),))]
    history.append(Message("tool", "x" * (limits.UNBROKEN_CHARACTERS + 1), call_id="c"))
    with pytest.raises(ApiError, match=r"newest round \(about 500\d\d\d\)"):
        fit(plain, history)
    remark = Message("user", "Read less of it.")
    assert fit(plain, [*history, remark]).conversation.messages == [TASK, remark]


def test_the_smallest_history_is_served_with_the_room_that_is_left(plain):
    newest = tool_round(999, size=LIMIT - 1000)
    kept = fit(plain, [TASK, *tool_rounds(5), *newest], max_tokens=2000).conversation.messages
    assert kept == [TASK, *newest]


def test_thoughts_that_the_template_hides_do_not_shrink_the_steps(plain):
    history, starts = [], set()
    for number in range(100):
        history.append(Message("user", f"Question {number}."))
        starts.add(fit(plain, history).conversation.messages[0])
        history.append(Message("assistant", "x " * 30, reasoning="y " * 1000))
    assert 2 < len(starts) < 10


@pytest.mark.parametrize("rounds", [500, limits.MESSAGES])
def test_the_text_that_is_rendered_does_not_grow_with_the_history(plain, monkeypatch, rounds):
    lengths, render = [], plain.text

    def measured(*arguments):
        text = render(*arguments)
        lengths.append(len(text))
        return text

    monkeypatch.setattr(plain, "text", measured)
    fit(plain, [SYSTEM, TASK, *tool_rounds(rounds)])
    assert len(lengths) <= 8
    assert sum(lengths) < 5 * LIMIT
