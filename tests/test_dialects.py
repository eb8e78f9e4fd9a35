"""Responses, Messages and completions, through their own SDKs."""

import json
import math

import anthropic
import openai
import pydantic
import pytest

from server.conversation import Message
from server.dialects.responses_store import History, ResponseStore
from server.errors import ApiError
from tests import shared
from tests.checkpoints import CONFIDENCE
from tests.serving import HERMES_CALL, TOOLS, WEATHER, user

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
CLAUDE_TOOLS = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in FLAT_TOOLS]
SCRIPT = f"<think>Hm.</think>Looking.{HERMES_CALL}"


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def dictated(server, script, **fields):
    return server.dictate(script, **fields)["messages"]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_tool_loop(server, stream):
    def create(**fields):
        if not stream:
            return server.openai.responses.create(model="m", tools=FLAT_TOOLS, **fields)
        with server.openai.responses.stream(model="m", tools=FLAT_TOOLS, **fields) as events:
            return events.get_final_response()

    asked = dictated(server, SCRIPT)
    first = create(input=asked)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, call.name, call.arguments) == (
        "Hm.",
        "Looking.",
        "weather",
        '{"city": "Oslo"}',
    )
    more = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "4"},
        *dictated(server, "It is 4."),
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        create(input=more, previous_response_id=first.id),
        create(input=[*asked, *(item.model_dump() for item in first.output), *more]),
        create(input=[*asked, *references, *more]),
    ]
    assert {(second.output_text, second.usage.input_tokens) for second in seconds} == {
        ("It is 4.", seconds[0].usage.input_tokens)
    }
    assert seconds[0].usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_responses_are_retrieved_and_deleted_and_never_silently_lost(server):
    responses = server.openai.responses
    kept, unkept = (
        responses.create(model="m", input=dictated(server, "Hi."), store=flag)
        for flag in (True, False)
    )
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for gone in (kept, unkept):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="is not found"):
            responses.create(model="m", input="More.", previous_response_id=gone.id)


def test_the_store_is_bounded_by_bytes():
    store = ResponseStore(25_000)
    for number in range(5):
        store.keep("", History([Message("user", "a" * 9000)]), {"id": str(number), "output": []})
    assert len(store.history("", "3").all_messages()) == 1
    with pytest.raises(ApiError, match="not found"):
        store.history("", "2")


def test_responses_event_sequence(server):
    events = server.events("/v1/responses", input=dictated(server, SCRIPT), tools=FLAT_TOOLS)
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert [kind for kind, last in zip(kinds, ["", *kinds], strict=False) if kind != last] == [
        *("created", "in_progress"),
        *(
            "output_item.added",
            "content_part.added",
            "reasoning_text.delta",
            "reasoning_text.done",
            "content_part.done",
            "output_item.done",
        ),
        *(
            "output_item.added",
            "content_part.added",
            "output_text.delta",
            "output_text.done",
            "content_part.done",
            "output_item.done",
        ),
        *(
            "output_item.added",
            "function_call_arguments.delta",
            "function_call_arguments.done",
            "output_item.done",
        ),
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == events[-1][
        "response"
    ]["output"]


ODD_TOOLS = [
    {"type": "custom", "name": "sql"},
    {"type": "namespace", "name": "files", "description": "", "tools": [FLAT_TOOLS[1]]},
    {"type": "web_search"},
]
ODD_CALLS = '<tool_call>{"name": "sql", "arguments": {"input": "a\\nb"}}</tool_call><tool_call>{"name": "files.clock", "arguments": {}}</tool_call>'


def test_custom_namespace_and_hosted_tools(server):
    reply = server.ok("/v1/responses", input=dictated(server, ODD_CALLS), tools=ODD_TOOLS)
    custom, inner = reply["output"]
    assert (custom["type"], custom["input"], inner["namespace"], inner["name"]) == (
        "custom_tool_call",
        "a\nb",
        "files",
        "clock",
    )
    assert reply["ignored_tools"] == ["web_search"]


def test_responses_structured_output_and_cut_calls(server):
    with server.openai.responses.stream(
        model="m", input=dictated(server, '{"town": "Oslo"}'), text_format=Place
    ) as events:
        parsed = events.get_final_response()
    assert (parsed.output_parsed, parsed.text.format.name) == (Place(city="Oslo"), "Place")
    events = server.events(
        "/v1/responses", input=dictated(server, HERMES_CALL), tools=FLAT_TOOLS, max_output_tokens=45
    )
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.incomplete", [])
    assert "response.output_item.done" not in [event["type"] for event in events]


@shared.needs_shared
@pytest.mark.parametrize(("script", "tools"), [(SCRIPT, FLAT_TOOLS), (ODD_CALLS, ODD_TOOLS)])
def test_responses_fit_openais_schemas(server, script, tools):
    for event in server.events(
        "/v1/responses", input=dictated(server, script), tools=tools, top_logprobs=1
    ):
        if not event["type"].endswith(".delta") or event["sequence_number"] < 9:
            shared.validate(event, "ResponseStreamEvent")


@pytest.mark.parametrize("stream", [False, True])
def test_messages_tool_loop(server, claude, stream):
    def create(messages, **fields):
        fields |= {"model": "m", "max_tokens": 500, "messages": messages, "tools": CLAUDE_TOOLS}
        if not stream:
            return claude.messages.create(**fields)
        with claude.messages.stream(**fields) as events:
            return events.get_final_message()

    asked = dictated(server, SCRIPT)
    first = create(asked)
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.name, call.input, first.stop_reason) == (
        "Hm.",
        "Looking.",
        "weather",
        {"city": "Oslo"},
        "tool_use",
    )
    result = user(
        [
            {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": [{"type": "text", "text": "4"}],
            }
        ]
    )
    history = [
        *asked,
        {"role": "assistant", "content": first.content},
        result,
        *dictated(server, "It is 4. Bye."),
    ]
    second = create(history, stop_sequences=[" Bye"])
    assert (second.content[0].text, second.stop_reason, second.stop_sequence) == (
        "It is 4.",
        "stop_sequence",
        " Bye",
    )
    counted = claude.messages.count_tokens(
        model="m", messages=history, tools=CLAUDE_TOOLS
    ).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_messages_thinking_and_structured_output(server, claude):
    messages = dictated(server, 'abcd{"town": "Oslo"}', reasoning_effort="high")
    reply = claude.messages.parse(
        model="m",
        max_tokens=99,
        messages=messages,
        output_format=Place,
        thinking={"type": "enabled", "budget_tokens": 3},
    )
    assert (reply.content[0].thinking, reply.parsed_output) == ("abc", Place(city="Oslo"))


def test_messages_errors(server, claude):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
        claude.messages.create(model="m", max_tokens=9, messages=[user("a" * 9000)])
    assert raised.value.body["type"] == "error"
    refusal = server.post("/v1/messages", messages=[user("Hi")], thread={"type": "create"})
    assert (refusal.status_code, refusal.json()["error"]["details"]) == (
        400,
        {"error_code": "thread_unsupported_request"},
    )


def test_a_billing_line_does_not_defeat_the_cache(server):
    for number in (1, 22):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"},
            {"type": "text", "text": "Help."},
        ]
        usage = server.ok("/v1/messages", system=system, messages=[user("Hi")], max_tokens=1)[
            "usage"
        ]
    assert usage["input_tokens"] == 1


def test_one_conversation_is_one_prompt_in_all_three_dialects(server):
    last, salt = dictated(server, "<think>Hm.</think>Same."), {"cache_salt": "three"}
    call = {"name": "weather", "arguments": '{"city":"Åre"}'}
    chat = server.chat(
        messages=[
            *({"role": "system", "content": "S"}, user("Q")),
            {
                "role": "assistant",
                "content": "A",
                "reasoning": "R",
                "tool_calls": [{"id": "c", "function": call}],
            },
            *({"role": "tool", "tool_call_id": "c", "content": "4"}, *last),
        ],
        tools=[WEATHER],
        **salt,
    )
    thought = {"type": "reasoning", "summary": [], "encrypted_content": "reins:Ug=="}
    items = [
        user("Q"),
        thought,
        {"role": "assistant", "content": "A"},
        {"type": "function_call", "call_id": "c", **call},
    ]
    items += [{"type": "function_call_output", "call_id": "c", "output": "4"}, *last]
    response = server.ok(
        "/v1/responses", instructions="S", input=items, tools=FLAT_TOOLS[:1], **salt
    )
    blocks = [
        {"type": "thinking", "thinking": "R"},
        {"type": "text", "text": "A"},
        {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Åre"}},
    ]
    turns = [
        user("Q"),
        {"role": "assistant", "content": blocks},
        user([{"type": "tool_result", "tool_use_id": "c", "content": "4"}]),
        *last,
    ]
    message = server.ok("/v1/messages", system="S", messages=turns, tools=CLAUDE_TOOLS[:1], **salt)
    all_but_one = chat["usage"]["prompt_tokens"] - 1
    assert (
        response["usage"]["input_tokens_details"]["cached_tokens"]
        == response["usage"]["input_tokens"] - 1
        == all_but_one
    )
    assert (message["usage"]["cache_read_input_tokens"], message["usage"]["input_tokens"]) == (
        all_but_one,
        1,
    )
    assert (
        chat["choices"][0]["message"]["content"]
        == response["output"][1]["content"][0]["text"]
        == message["content"][1]["text"]
        == "Same."
    )


@pytest.mark.parametrize(
    "recorded",
    shared.recorded_requests() or [pytest.param({}, marks=shared.needs_shared)],
    ids=lambda r: r.get("client"),
)
def test_recorded_requests(server, recorded):
    path, limits = (
        recorded["path"],
        dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens"], 20),
    )
    body = recorded["body"] | limits
    response = server.post(path, **body)
    if "thread" in body or "previous_response_id" in body:
        assert response.status_code == 400
        assert (
            "thread_unsupported_request" in response.text
            or "previous_response_not_found" in response.text
        )
        return
    assert response.status_code == 200, response.text
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    for reply in map(json.loads, lines if body.get("stream") else [response.text]):
        if path == "/v1/chat/completions":
            shared.validate(reply, f"CreateChatCompletion{'Stream' * bool(lines)}Response")
        elif path == "/v1/responses":
            shared.validate(reply, "ResponseStreamEvent" if lines else "Response")
        elif path == "/v1/messages":
            pydantic.TypeAdapter(
                anthropic.types.RawMessageStreamEvent if lines else anthropic.types.Message
            ).validate_python(reply)
        else:
            assert reply["input_tokens"] > 0


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_text_or_tokens_and_parse_nothing(server):
    tokens = server.ok("/tokenize", **server.dictate("<think>a</think>b"))["tokens"]
    text = server.ok("/detokenize", tokens=tokens)["prompt"]
    reply = server.openai.completions.create(model="m", prompt=[tokens, tokens], n=2)
    assert [choice.text for choice in reply.choices] == ["<think>a</think>b"] * 4
    assert reply.usage.prompt_tokens == 2 * len(tokens)
    chunks = list(
        server.openai.completions.create(
            model="m", prompt=text, echo=True, max_tokens=2, stream=True
        )
    )
    assert ("".join(c.choices[0].text for c in chunks), chunks[-1].choices[0].finish_reason) == (
        f"{text}<think>a",
        "length",
    )


@pytest.mark.parametrize("more", [0, 1])
def test_echo_scores_the_prompt_even_when_it_is_cached(server, more):
    prompt = server.ok("/tokenize", **server.dictate("ab"))["tokens"] + list(
        map(server.scripted.token, "az")
    )
    for _ in range(2):
        reply = server.ok("/v1/completions", prompt=prompt, echo=True, logprobs=1, max_tokens=more)
        table = reply["choices"][0]["logprobs"]
        assert all(len(column) == len(prompt) + more for column in table.values())
        first, *_, right, wrong = table["token_logprobs"][: len(prompt)]
        assert (first, round(right, 3), list(table["top_logprobs"][len(prompt) - 1])) == (
            None,
            0,
            ["b"],
        )
        assert math.isclose(wrong, -CONFIDENCE, abs_tol=0.01)


def test_metrics_and_logs_count_a_request_and_keep_none_of_its_text(server):
    names = (
        "generated_tokens_total",
        "tool_calls_total",
        "time_to_first_token_seconds_count",
        "interventions_total",
    )
    request = server.dictate(f"<think>SECRET?{HERMES_CALL}", tools=TOOLS, thinking_budget=6)
    before = list(map(server.metric, names))
    reply = server.chat(**request)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [
        reply["usage"]["completion_tokens"],
        1,
        1,
        1,
    ]
    (line,) = [line for line in server.log.splitlines() if reply["id"] in line]
    assert f"prompt_tokens={reply['usage']['prompt_tokens']}" in line
    assert "SECRET" not in server.log


def test_docs_describe_the_fields_that_we_add(server):
    assert server.http.get("/docs").status_code == 200
    fields = server.http.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"][
        "properties"
    ]
    standard = (
        openai.types.chat.completion_create_params.CompletionCreateParamsStreaming.__annotations__
    )
    assert all("description" in field for name, field in fields.items() if name not in standard)
