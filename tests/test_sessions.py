"""Nothing that a model or a tool has put in a history ends an agent's session."""

import json

import pytest

from server.conversation import Conversation, Message
from server.dialects.messages_request import MessagesRequest
from server.dialects.responses_request import ResponsesRequest, as_messages
from tests.serving import user
from tests.templates import Loaded, loaded, source

CHAT = "/v1/chat/completions"
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look"}}]}
USE = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}],
}


def result(content, **more):
    return user([{"type": "tool_result", "tool_use_id": "c", "content": content, **more}])


def prompt(**body):
    conversation = MessagesRequest.model_validate(body).conversation()
    conversation.check()
    return loaded("envelopes.jinja").text(conversation)


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        (
            [user([PICTURE]), {"role": "assistant", "content": "Sorry."}, user("Then this.")],
            "messages[0].content[0]",
        ),
        (
            [user("Q"), CALL, {"role": "tool", "content": ["Here.", PICTURE]}],
            "messages[2].content[1]",
        ),
        # Chat has no images in results, so frameworks send a tool's picture as the user.
        (
            [user("Q"), CALL, {"role": "tool", "content": "See below."}, user([PICTURE])],
            "messages[3].content[0]",
        ),
    ],
)
def test_what_the_model_cannot_take_becomes_a_placeholder_that_is_listed(server, messages, param):
    reply = server.chat(messages=messages, max_tokens=1)
    assert [(a["kind"], a["param"]) for a in reply["adjustments"]] == [("placeholder", param)]
    assert (
        server.events(CHAT, messages=messages, max_tokens=1)[-1]["adjustments"]
        == reply["adjustments"]
    )
    tokens = server.ok("/tokenize", messages=messages)["tokens"]
    assert "[image_url omitted" in server.ok("/detokenize", tokens=tokens)["prompt"]


def test_responses_lists_its_placeholders_too(server):
    items = [
        user("Q"),
        {"type": "function_call", "call_id": "c", "name": "look"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
        {"type": "next_years_call", "call_id": "d"},
        user("Go on."),
    ]
    reply = server.ok("/v1/responses", input=items, max_output_tokens=1)
    assert [a["param"] for a in reply["adjustments"]] == ["input[2].output[0]", "input[3]"]


@pytest.mark.parametrize(
    "value",
    [{"degrees": 4}, [{"id": 1, "text": "milk"}], {"type": "text", "value": "a"}, [1, 2], False],
)
def test_a_result_may_be_any_json(server, value):
    tokens = server.ok("/tokenize", messages=[user("Q"), CALL, {"role": "tool", "content": value}])[
        "tokens"
    ]
    assert json.dumps(value) in server.ok("/detokenize", tokens=tokens)["prompt"]


DEEP = {"name": "f", "arguments": '{"a": ' + "[" * 900 + "]" * 900 + "}"}


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/v1/messages", {"content": [{"type": "new", "id": 3, "tool": "bash", "text": {}}]}),
        (CHAT, {"content": [{"inlineData": {}}], "reasoning": {"summary": "Hm."}}),
        (CHAT, {"tool_calls": [{"id": 1, "function": DEEP}]}),
    ],
)
def test_a_strange_earlier_turn_is_served(server, path, message):
    server.ok(path, messages=[user("Q"), message | {"role": "assistant"}, user("R")], max_tokens=1)


def test_a_tools_pictures_may_come_one_to_a_message(server):
    messages = [
        user("Q"),
        CALL,
        {"role": "tool", "content": "See."},
        user([PICTURE]),
        user([PICTURE]),
    ]
    assert len(server.chat(messages=messages, max_tokens=1)["adjustments"]) == 2


def test_half_a_character_is_replaced_wherever_it_is(server):
    arguments = '{"a": "\\ud83d"}'  # Here it is hidden in an escape.
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    body = json.dumps({"messages": [user("cut \ud83d"), call], "\udc00": 1})
    tokens = server.http.post("/tokenize", content=body).json()["tokens"]
    assert server.ok("/detokenize", tokens=tokens)["prompt"].count("\ufffd") == 2


def test_documents_and_search_results_are_text():
    document = {"type": "document", "title": "TITLE", "source": {"type": "text", "data": "BODY"}}
    found = {
        "type": "search_result",
        "source": "SOURCE",
        "title": "HIT",
        "content": [{"type": "text", "text": "PASSAGE"}],
    }
    text = prompt(messages=[user([document]), USE, result([found])])
    assert "TITLE\nBODY" in text
    assert "HIT\nSOURCE\nPASSAGE" in text


def test_a_failed_result_says_so():
    assert "[tool error] No such file." in prompt(
        messages=[user("Q"), USE, result("No such file.", is_error=True)]
    )


def test_a_deferred_tool_is_shown_once_the_history_refers_to_it():
    tools = [{"name": "look"}, {"name": "fetch", "description": "FETCHES", "defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "fetch"}
    change = {"tool": {"type": "tool_reference", "name": "fetch"}}
    added, removed = (
        {"role": "system", "content": [change | {"type": kind}]}
        for kind in ("tool_addition", "tool_removal")
    )
    histories = [], [USE, result([reference])], [added], [added, removed]
    shown = [
        "FETCHES" in prompt(messages=[user("Q"), *history], tools=tools) for history in histories
    ]
    assert shown == [False, True, True, False]


def test_tools_that_an_item_adds_are_declared():
    added = {"type": "additional_tools", "tools": [{"type": "function", "name": "later"}]}
    request = ResponsesRequest.model_validate({"input": [user("Q"), added]})
    assert [tool.name for tool in request.conversation(as_messages(request.input)).tools] == [
        "later"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_in_chat(server, stream):
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    request = server.dictate(
        '<tool_call>{"name": "patch", "arguments": {"input": "a\\n\\"b"}}</tool_call>', tools=tools
    )
    if stream:
        deltas = [chunk["choices"][0]["delta"] for chunk in server.events(CHAT, **request)]
        (call,) = [call for delta in deltas for call in delta.get("tool_calls", ())]
    else:
        (call,) = (
            server.openai.chat.completions.create(model="m", **request)
            .choices[0]
            .message.model_dump()["tool_calls"]
        )
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": 'a\n"b'})
    tokens = server.ok(
        "/tokenize", messages=[user("Q"), {"role": "assistant", "tool_calls": [call]}], tools=tools
    )["tokens"]
    assert '{"input": "a\\n\\"b"}' in server.ok("/detokenize", tokens=tokens)["prompt"]


def test_token_limits_of_minus_one_and_zero(server):
    assert server.say("All of it.", max_tokens=-1).content == "All of it."
    body = {"messages": [user("Warm the cache.")], "cache_salt": "zero"}
    reply = server.ok("/v1/messages", **body, max_tokens=0)
    assert (reply["content"], reply["stop_reason"], reply["usage"]["output_tokens"]) == (
        [],
        "max_tokens",
        0,
    )
    assert server.ok("/v1/messages", **body, max_tokens=1)["usage"]["input_tokens"] == 1


def test_messages_thinks_only_when_asked():
    own, hello = loaded("qwen3.5.jinja"), {"messages": [user("Hi")]}
    for fields, ending in (({}, "</think>\n\n"), ({"thinking": {"type": "adaptive"}}, "<think>\n")):
        assert own.text(MessagesRequest.model_validate(hello | fields).conversation()).endswith(
            ending
        )


PICKY = """{% set effort = reasoning_effort | default("xhigh") %}
{% if effort not in ["low", "medium", "xhigh"] %}{{ raise_exception("No such effort.") }}{% endif %}
Effort: {{ effort }}."""


@pytest.mark.parametrize(
    ("effort", "taken"),
    [
        ("none", "low"),
        ("minimal", "low"),
        ("medium", "medium"),
        ("high", "xhigh"),
        ("max", "xhigh"),
        (0.5, "medium"),
    ],
)
def test_an_effort_that_the_template_refuses_maps_to_the_nearest(effort, taken):
    own = Loaded(PICKY + source("envelopes.jinja"))
    assert f"Effort: {taken}." in own.text(Conversation([Message("user", "Hi")], effort=effort))


def test_context_that_follows_the_first_question_joins_the_system_prompt():
    context, answer = (
        {"role": "system", "content": "CONTEXT"},
        {"role": "assistant", "content": "A"},
    )
    first = prompt(system="S", messages=[user("Q"), context])
    assert first == prompt(system="S\n\nCONTEXT", messages=[user("Q")])
    later = prompt(system="S", messages=[user("Q"), context, answer, user("R"), context])
    assert later.startswith(first)
    assert later.rindex("CONTEXT") > later.rindex("R<")
