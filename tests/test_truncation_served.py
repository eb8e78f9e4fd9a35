"""Responses' `truncation`, through the SDK. The scripted model has a context of 8,192 bytes."""

import re
from itertools import pairwise

import openai
import pytest

from server import limits
from tests import shared
from tests.serving import HERMES_CALL, WEATHER, user

CONTEXT = 8192
TOOLS = [{"type": "function", **WEATHER["function"]}]
AGENT = {"model": "m", "instructions": "Be brief.", "tools": TOOLS}


def tool_round(number, size=200):
    call_id = f"call_{number}"
    return [
        {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": call_id, "output": f"{number} " * (size // 3)},
    ]


def session(rounds, size=200):
    return [user("Watch the sky."), *(item for n in range(rounds) for item in tool_round(n, size))]


def create(server, **fields):
    fields = AGENT | {"truncation": "auto", "max_output_tokens": 1} | fields
    return server.openai.responses.create(**fields)


def dropped(response):
    """How many messages were dropped, and of how many."""
    adjustments = response.model_extra.get("adjustments")
    if not adjustments:
        return None
    assert (adjustments[0]["kind"], adjustments[0]["param"]) == ("truncation", "input")
    return tuple(map(int, re.match(r"Dropped (\d+) of (\d+)", adjustments[0]["reason"]).groups()))


@pytest.mark.parametrize("truncation", [openai.omit, None, "disabled"])
def test_an_overflow_is_refused_by_default(server, truncation):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(server, input=session(40), truncation=truncation)
    assert refusal.value.code == "context_length_exceeded"
    assert create(server, input="Hi.", truncation=truncation).truncation == "disabled"


def test_an_unknown_strategy_is_refused(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(server, input="Hi.", truncation="middle")
    assert refusal.value.param == "truncation"


@shared.needs_shared
def test_whole_and_streamed_replies_say_what_was_dropped(server):
    history = session(40) + server.dictate(HERMES_CALL)["messages"]
    body = AGENT | {"input": history, "truncation": "auto"}
    whole, events = server.ok("/v1/responses", **body), server.events("/v1/responses", **body)
    shared.validate(whole, "Response")
    for event in events:
        shared.validate(event, "ResponseStreamEvent")
    assert {event["response"]["truncation"] for event in events if "response" in event} == {"auto"}
    assert events[-1]["response"]["adjustments"] == whole["adjustments"]
    with server.openai.responses.stream(**body) as stream:
        response = stream.get_final_response()
    assert response.output[0].arguments == '{"city": "Oslo"}'
    assert dropped(response)[1] == 83
    assert dropped(server.openai.responses.retrieve(response.id)) == dropped(response)


def test_the_cache_hits_between_steps_however_the_history_is_sent(server):
    history, previous, responses = session(0), None, []
    added = history
    for number in range(45):
        response = create(server, input=added, previous_response_id=previous)
        resent = create(server, input=history, store=False)
        assert dropped(resent) == dropped(response)
        assert resent.usage.input_tokens == response.usage.input_tokens
        responses.append(response)
        added, previous = [user("Go on."), *tool_round(number)], response.id
        history = [*history, *(item.model_dump() for item in response.output), *added]
    moves = 0
    for earlier, later in pairwise(responses):
        if (dropped(earlier) or [0])[0] == (dropped(later) or [0])[0]:
            assert later.usage.input_tokens_details.cached_tokens >= earlier.usage.input_tokens
        else:
            moves += 1
    assert 2 <= moves <= 7


def test_the_stored_history_loses_nothing(server):
    first = create(server, input=session(40))
    assert dropped(first)
    count = server.openai.responses.input_tokens.count
    more = [user("And now?")]
    stored = count(**AGENT, input=more, previous_response_id=first.id)
    resent = count(**AGENT, input=[*session(40), *(i.model_dump() for i in first.output), *more])
    assert stored.input_tokens == resent.input_tokens > CONTEXT


@pytest.mark.parametrize(("max_tokens", "room"), [(None, 1800), (3000, 3000), (10**6, 3600)])
def test_the_reply_has_room(server, max_tokens, room):
    body = AGENT | {"truncation": "auto", "max_output_tokens": max_tokens}
    for rounds in range(10, 40):
        counted = server.ok("/v1/responses/input_tokens", input=session(rounds), **body)
        assert counted["input_tokens"] + room <= CONTEXT


def test_the_count_is_that_of_the_reply(server):
    history = session(40) + server.dictate("Sunny.")["messages"]
    counted = server.openai.responses.input_tokens.count(**AGENT, input=history, truncation="auto")
    response = create(server, input=history, max_output_tokens=None)
    assert (response.output_text, response.usage.input_tokens) == ("Sunny.", counted.input_tokens)


def test_a_stored_history_may_outgrow_the_limits_of_one_request(server):
    rounds = limits.MESSAGES // 2 - 1
    first = create(server, input=session(rounds))
    second = create(server, input=session(rounds), previous_response_id=first.id)
    assert dropped(second)[1] > limits.MESSAGES


def test_a_placeholder_that_was_dropped_is_not_listed(server):
    history = session(40)
    history[2]["output"] = [{"type": "input_image", "image_url": "data:image/png;base64,AA=="}]
    assert len(create(server, input=history).adjustments) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"instructions": "a " * 5000, "input": session(3)}, "instructions and tools"),
        ({"input": [user("a " * 5000), *tool_round(0), *tool_round(1)]}, "the task"),
        ({"input": session(3) + tool_round(99, size=10_000)}, "the newest round"),
    ],
)
def test_what_cannot_be_dropped_is_named(server, stream, fields, cause):
    with pytest.raises(openai.BadRequestError, match=rf"{cause} \(about 10\d\d\d\b") as refusal:
        create(server, stream=stream, **fields)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    assert "maximum context length is 8192" in refusal.value.message
