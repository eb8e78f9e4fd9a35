"""Chat completions, through a real server and a scripted model."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests import shared
from tests.checkpoints import CONFIDENCE, END
from tests.serving import CLOCK, HERMES_CALL, OSLO, TOOLS, WEATHER, function, user, wait_for

CHAT = "/v1/chat/completions"
CLOCK_CALL = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_sdk_completes_a_tool_loop(server, stream):
    def reply(script, **fields):
        request = server.dictate(script, tools=TOOLS, **fields) | {"model": "anything"}
        if not stream:
            return server.openai.chat.completions.create(**request).choices[0]
        with server.openai.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    first = reply(f"<think>\nLook it up.\n</think>\n\nOne moment.\n{HERMES_CALL}\n{CLOCK_CALL}")
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content, first.message.reasoning) == (
        "tool_calls",
        "One moment.",
        "Look it up.",
    )
    assert [(c.function.name, c.function.arguments) for c in calls] == [
        ("weather", '{"city": "Oslo"}'),
        ("clock", "{}"),
    ]
    assert calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": call.id, "content": "4"} for call in calls]
    second = reply("It is 4.", before=[user("Weather?"), first.message.model_dump(), *results])
    assert (second.finish_reason, second.message.content) == ("stop", "It is 4.")


@shared.needs_shared
def test_replies_fit_openais_schemas(server):
    request = server.dictate(
        f"<think>a</think>é{HERMES_CALL}", tools=TOOLS, n=2, logprobs=True, top_logprobs=2
    )
    shared.validate(server.chat(**request), "CreateChatCompletionResponse")
    for chunk in server.events(CHAT, **request, stream_options={"include_usage": True}):
        shared.validate(chunk, "CreateChatCompletionStreamResponse")
    shared.validate(server.http.get("/v1/models").json(), "ListModelsResponse")
    shared.validate(server.post(CHAT).json(), "ErrorResponse")
    shared.validate(
        server.ok("/v1/completions", prompt="a", logprobs=1), "CreateCompletionResponse"
    )


def test_models_and_health(server):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert (model["id"], model["max_model_len"]) == (server.scripted.folder.name, 8192)
    assert server.http.get("/v1/models/any/name").json() == model
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/version").status_code == 404  # a router would take us for vLLM


def test_characters_that_span_tokens_arrive_whole(server):
    assert server.say(text := "  é😀\u2028語 \n").content == text


def test_without_tools_whatever_is_written_stays_content(server):
    said = server.say(f"See: {HERMES_CALL}")
    assert (said.content, said.calls, said.finish) == (f"See: {HERMES_CALL}", [], "stop")


def test_a_marker_spelled_in_ordinary_pieces_is_text(server):
    script = HERMES_CALL.replace("<tool_call>", "<tool·_call>").replace(
        "</tool_call>", "</tool·_call>"
    )
    said = server.say(script, tools=TOOLS)
    assert (said.content, said.calls) == (HERMES_CALL, [])


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_a_marker_token_inside_a_string_is_data(server, temperature):
    said = server.say(
        HERMES_CALL.replace("Oslo", "a</tool_call>b"), tools=TOOLS, temperature=temperature
    )
    assert said.calls == [("weather", {"city": "a</tool_call>b"})]


def test_stop_strings_match_content_only(server):
    script = f"<think>STOP</think>A ST{HERMES_CALL.replace('Oslo', 'STOP')}B STO STOP C"
    said = server.say(script, tools=TOOLS, stop=["STOP"])
    assert (said.reasoning, said.content) == ("STOP", "A STB STO")
    assert said.calls == [("weather", {"city": "STOP"})]
    assert server.say("one two", stop=" t").content == "one"
    assert server.say("one tw", stop="two").content == "one tw"


def test_usage(server):
    request = server.dictate("<think>abc</think>de", cache_salt="usage")
    first, again = server.chat(**request)["usage"], server.chat(**request)["usage"]
    assert first["prompt_tokens"] == server.ok("/tokenize", **request)["count"]
    assert (first["completion_tokens"], first["completion_tokens_details"]["reasoning_tokens"]) == (
        8,
        5,
    )
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    assert again["prompt_tokens_details"]["cached_tokens"] == first["prompt_tokens"] - 1
    last = server.events(
        CHAT, **request | {"cache_salt": "other"}, stream_options={"include_usage": True}
    )[-1]
    assert (last["choices"], last["usage"]) == ([], first)


def test_a_turn_that_is_sent_back_is_found_in_the_cache(server):
    compact = (
        '<tool_call>\n{"name": "weather", "arguments": {"city":"Oslo",  "days":2}}\n</tool_call>'
    )
    request = server.dictate(compact, tools=TOOLS)
    first = server.chat(**request)
    message = first["choices"][0]["message"]
    request["messages"] += [
        message,
        {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "4"},
    ]
    cached = server.chat(**request, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - 1


def test_lengths(server):
    assert (
        server.say("abcdef", max_tokens=3).content,
        server.say("abcdef", max_completion_tokens=3).finish,
    ) == ("abc", "length")
    assert server.say("abc", max_tokens=10**9).finish == "stop"
    assert server.say(f"ab{END}cd", ignore_eos=True, max_tokens=5).content == "abcd"
    assert (
        server.say(f"ab{END}cd", min_tokens=3, logit_bias={server.scripted.token("!"): 1}).content
        == "ab!cd"
    )
    reply = server.chat(messages=[user("a" * 8160)], max_tokens=5000, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 8192


def test_a_call_cut_off_by_the_limit_is_not_offered(server):
    said = server.say(HERMES_CALL, tools=TOOLS, max_tokens=45)
    assert (said.finish, said.calls, said.content) == ("length", [], "")
    assert "cut off" in said.reply["rejected_calls"][0]["reason"]
    assert "rejected a call frame" in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_does_not_fit_is_a_400(server, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai.chat.completions.create(model="m", messages=[user("a" * 9000)], stream=stream)
    assert raised.value.code == "context_length_exceeded"
    assert raised.value.body["message"] == (
        "This model's maximum context length is 8192 tokens. "
        "Your prompt is too long: it has 9019 tokens and exceeds the context window."
    )


def test_bias_and_penalties(server):
    rival = {server.scripted.token("x"): CONFIDENCE - 3}
    assert server.say("aaaa", logit_bias=rival).content == "aaaa"
    assert server.say("aaaa", logit_bias=rival, frequency_penalty=2).content == "aaxa"
    assert (
        server.say("aaaa", logit_bias=rival, frequency_penalty=1.1, presence_penalty=2).content
        == "axaa"
    )
    assert server.say("aaaa", logit_bias=rival, repetition_penalty=1.2, max_tokens=1).content == "x"


def test_logprobs_are_the_models_own(server):
    bias = {server.scripted.token("x"): 100}
    request = server.dictate(
        "ab", logprobs=True, top_logprobs=3, logit_bias=bias, temperature=0.1, max_tokens=2
    )
    entries = server.chat(**request)["choices"][0]["logprobs"]["content"]
    assert [
        (entry["token"], entry["bytes"], entry["top_logprobs"][0]["token"]) for entry in entries
    ] == [("x", [120], "a"), ("x", [120], "b")]
    assert all(
        math.isclose(entry["logprob"], -CONFIDENCE, abs_tol=0.01)
        and len(entry["top_logprobs"]) == 3
        for entry in entries
    )
    streamed = (chunk["choices"][0]["logprobs"] for chunk in server.events(CHAT, **request))
    assert [entry for each in streamed if each for entry in each["content"]] == entries


def test_seeds_and_choices(server):
    rivals = {server.scripted.token(letter): CONFIDENCE for letter in "wxyz"}
    request = server.dictate("a" * 20, logit_bias=rivals, temperature=1, max_tokens=20)

    def texts(**fields):
        return [
            choice["message"]["content"] for choice in server.chat(**request | fields)["choices"]
        ]

    three = texts(seed=5, n=3)
    assert len(set(three)) == 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: texts(seed=5), range(4))) == [three[:1]] * 4
    assert texts() != texts()


def test_tool_choice(server):
    named = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    helped = {
        "tools": TOOLS,
        "max_tokens": 600,
        "logit_bias": {
            server.scripted.token(text): 5 + i
            for i, text in enumerate(["<tool_call>", *'n"}', END])
        },
    }
    for choice in (named, allowed):
        assert server.say(HERMES_CALL, tool_choice=choice, **helped).calls == [("clock", {})]
    said = server.say(
        "<think>Hm.</think>No.", tool_choice="required", **helped | {"tools": [CLOCK]}
    )
    assert (said.reasoning, said.content, said.calls) == ("Hm.", "", [("clock", {})])
    assert server.say(HERMES_CALL + CLOCK_CALL, parallel_tool_calls=False, **helped).calls == [OSLO]
    said = server.say(HERMES_CALL, tools=TOOLS, tool_choice="none")
    assert said.calls == []
    assert "<tool_call>" not in said.content


def test_a_call_that_does_not_fit_is_made_to(server):
    said = server.say(
        HERMES_CALL.replace('"Oslo"', '"Oslo", "days": x'),
        tools=TOOLS,
        logit_bias={server.scripted.token("7"): 5},
    )
    assert said.calls == [("weather", {"city": "Oslo", "days": 7})]


def test_response_format_applies_after_thinking(server):
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer"}},
        "required": ["n"],
        "additionalProperties": False,
    }
    shaped = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": True}}
    said = server.say('<think>Not JSON.</think>{"m": 1} and more', response_format=shaped)
    assert (said.reasoning, json.loads(said.content), said.finish) == (
        "Not JSON.",
        {"n": 1},
        "stop",
    )
    assert (
        server.say(
            '["a": [1]}',
            response_format={"type": "json_object"},
            logit_bias={server.scripted.token("{"): 5},
        ).content
        == '{"a": [1]}'
    )
    assert server.say(HERMES_CALL, response_format=shaped, tools=TOOLS).calls == [OSLO]


def test_legacy_functions(server):
    history = [
        user("Hi"),
        {"role": "assistant", "function_call": {"name": "clock", "arguments": "{}"}},
        {"role": "function", "name": "clock", "content": "4"},
    ]
    request = server.dictate(
        HERMES_CALL,
        before=history,
        functions=[WEATHER["function"]],
        function_call={"name": "weather"},
    )
    choice = server.chat(**request)["choices"][0]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {
        "name": "weather",
        "arguments": '{"city": "Oslo"}',
    }
    assert (
        server.events(CHAT, **request)[1]["choices"][0]["delta"]["function_call"]["name"]
        == "weather"
    )


def prompt(server, **body):
    return server.ok("/detokenize", tokens=server.ok("/tokenize", **body)["tokens"])["prompt"]


def test_requests_as_clients_write_them_make_the_same_prompt(server):
    clean = prompt(
        server,
        messages=[
            {"role": "system", "content": "S"},
            user("U"),
            {"role": "assistant", "content": ""},
            user("V"),
        ],
    )
    messy = [
        {"role": "developer", "content": [{"type": "text", "text": "S", "cache_control": {}}]},
        {"role": "user", "content": ["U"], "name": None},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "T"}],
            "tool_calls": None,
            "audio": None,
            "parsed": 1,
        },
        user({"type": "text", "text": "V"}),
    ]
    assert (
        prompt(server, messages=messy, tools=[], tool_choice=None, stop=None, brand_new=1) == clean
    )
    body = "\ufeff" + json.dumps({"messages": messy}, indent=1)
    form = server.http.post(
        "/tokenize",
        content=body.encode(),
        headers={"content-type": "application/x-www-form-urlencoded"},
    )
    assert form.json()["count"] == server.ok("/tokenize", messages=messy)["count"]


def test_template_variables_and_continuing(server):
    assert prompt(
        server, messages=[user("U")], chat_template_kwargs={"enable_thinking": True}
    ).endswith("<think>")
    assert server.say("a</think>b", reasoning_effort="high").reasoning == "a"
    assert prompt(
        server,
        messages=[user("U"), {"role": "assistant", "content": "So"}],
        continue_final_message=True,
    ).endswith("\nSo")


STRICT = function("f", {"a": {"type": "array", "uniqueItems": True}}, strict=True)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (
            {
                "messages": [
                    user([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a"}}])
                ]
            },
            "image_url",
        ),
        ({"messages": [user([{"type": "input_audio"}])]}, "messages[0].content[0]"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"audio": {"voice": "a"}}, "audio"),
        ({"guided_json": "{"}, "guided_json"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [user(5)]}, "messages[0].content"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "gone"}}},
            "gone",
        ),
        ({"tools": [CLOCK, CLOCK]}, "clock"),
        ({"tools": [function("a b")]}, "a b"),
        (
            {
                "tools": [function("f", {"a": {"$ref": "#/gone"}}, strict=True)],
                "tool_choice": "none",
            },
            "#/gone",
        ),
        ({"tools": [STRICT]}, "`f`: `uniqueItems`"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(server, fields, named):
    response = server.post(CHAT, **{"messages": [user("Hi")], "stream": True} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def is_idle(server):
    load = server.load()
    return load["num_running_reqs"] == load["num_waiting_reqs"] == load["num_used_tokens"] == 0


def test_a_closed_connection_frees_its_sequences(server):
    before = (
        server.metric("requests_total", outcome="disconnected"),
        server.metric("generated_tokens_total"),
    )
    with server.endless(n=128), server.endless():  # the second is queued
        wait_for(lambda: server.load()["num_waiting_reqs"])
    with pytest.raises(httpx.ReadTimeout):
        server.http.post(
            CHAT, json={"messages": [user("Hi")], "ignore_eos": True, "n": 64}, timeout=0.3
        )
    wait_for(
        lambda: (
            is_idle(server)
            and server.metric("requests_total", outcome="disconnected") == before[0] + 3
        )
    )
    assert server.metric("generated_tokens_total") - before[1] < 64 * 8000


def test_an_idle_server_uses_no_cpu(server):
    wait_for(lambda: is_idle(server))
    time.sleep(0.2)
    before = server.engine.num_ctx_switches()
    time.sleep(0.5)
    assert server.engine.num_ctx_switches() == before
