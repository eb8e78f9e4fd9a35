"""Bad and oversized input, through a real socket."""

import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from server import bodies, limits
from server.conversation import SLICE
from server.errors import ApiError
from tests.checkpoints import POISON, Scripted
from tests.serving import Server, answer, closed, function, user

CHAT = "/v1/chat/completions"
HELLO = {"messages": [user("Hi")], "max_tokens": 1}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


SIZED = {
    "messages": (limits.MESSAGES, lambda n: {"messages": [{"role": "system", "content": ""}] * n}),
    "tools": (limits.TOOLS, lambda n: {"tools": [function(f"f{i}") for i in range(n)]}),
    "name": (limits.TOOL_NAME, lambda n: {"tools": [function("f" * n)]}),
    "`n`": (limits.CHOICES, lambda n: {"n": n}),
    "stop": (limits.STOPS, lambda n: {"stop": ["a"] * n}),
    "stop[0]": (limits.STOP_LENGTH, lambda n: {"stop": "a" * n}),
    "top_logprobs": (limits.TOP_LOGPROBS, lambda n: {"top_logprobs": n}),
    "logit_bias": (limits.LOGIT_BIASES, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    "nested": (limits.JSON_DEPTH, lambda n: {"extra": nested(n - 1)}),
    "JSON values": (limits.JSON_VALUES, lambda n: {"extra": [0] * (n - 6)}),
    "JSON objects": (limits.JSON_OBJECTS, lambda n: {"extra": [{}] * (n - 2)}),
    "digits": (limits.INTEGER_DIGITS, lambda n: {"extra": 10 ** (n - 1)}),
    "schemas": (
        limits.SCHEMA_BYTES,
        lambda n: {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": {"title": "a" * (n - 19)}},
            }
        },
    ),
}


@pytest.mark.parametrize("name", SIZED)
def test_each_limit_is_met_and_then_refused_by_name(server, name):
    limit, fields = SIZED[name]
    assert server.post("/tokenize", **HELLO | fields(limit)).status_code == 200
    refusal = server.post(CHAT, **HELLO | fields(limit + 1))
    assert refusal.status_code in (400, 413)
    assert name in refusal.json()["error"]["message"]


def test_a_large_body_is_refused_before_it_is_sent_or_while_it_is(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
            % (limits.BODY_BYTES + 1)
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunks = (b" " * 2**20 for _ in range(limits.BODY_BYTES // 2**20 + 1))
    assert server.http.post(CHAT, content=chunks).status_code == 413


def test_punctuation_inside_strings_does_not_count_as_values(server):
    assert server.post(CHAT, **HELLO, extra='\\",[' * limits.JSON_VALUES).status_code == 200


def test_a_huge_prompt_is_refused_without_being_tokenised_whole(server):
    error = server.post(CHAT, messages=[user("a " * 5_000_000)]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "about" in error["message"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b'{"messages": [{"role": "user"}], "temperature": NaN}', "temperature"),
        (b'{"messages": [{"role": "user"}], "logit_bias": {"1": 1e999}}', "logit_bias.1"),
        (b'{"messages": [{"role": "user"}], "top_p": "nan"}', "top_p"),
        (b'{"messages": "\xff"}', "not valid JSON"),
        (b'{"seed": ' + b"1" * 5000 + b"}", "not valid JSON"),
        (b"[" * 100_000, "nested"),
        (b"[]", "object"),
        (b"{", "not valid JSON"),
        (b"", "body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_bodies(server, body, named):
    response = server.http.post(CHAT, content=body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [1, 99999]}),
        ("/v1/completions", {"prompt": [-1]}),
        ("/v1/completions", {"prompt": ""}),
        ("/detokenize", {"tokens": [2**70]}),
    ],
)
def test_token_ids_outside_the_vocabulary(server, path, body):
    response = server.post(path, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *body)


def test_a_grammar_that_llguidance_refuses_fails_only_its_request(server):
    links = {
        str(n): closed(
            {f"{n}_{k}": True for k in range(60)} | {"next": {"$ref": f"#/$defs/{n + 1}"}}
        )
        for n in range(600)
    }
    shape = answer({"$ref": "#/$defs/0", "$defs": links | {"600": True}})
    with server.endless() as other:
        response = server.post(CHAT, **HELLO, stream=True, response_format=shape)
        assert (response.status_code, "65,000 symbols" in response.text) == (400, True)
        assert "error" not in "".join(next(other) for _ in range(20))


@pytest.mark.parametrize(
    ("path", "field", "last"),
    [
        (CHAT, "messages", None),
        ("/v1/responses", "input", "response.failed"),
        ("/v1/messages", "messages", "error"),
    ],
)
def test_nan_in_the_logits_fails_that_request_alone(server, path, field, last):
    poisoned = {field: [user("Hi" + POISON)]}
    with server.endless() as other:
        assert server.post(path, **poisoned).status_code == 500
        final = server.events(path, **poisoned)[-1]
        assert final.get("type") == last
        assert "NaN" in json.dumps(final)
        assert "error" not in "".join(next(other) for _ in range(20))
    assert server.say("Still fine.").content == "Still fine."


def test_a_history_that_a_template_can_only_lose_is_a_400(tmp_path):
    template = tmp_path / "strict.jinja"
    template.write_text(
        "{% if messages | length > 2 %}{{ raise_exception('Too chatty') }}{% endif %}{{ messages[0].content }}"
    )
    with Server(Scripted(tmp_path), "--chat-template", str(template)) as server:
        response = server.post(
            CHAT, messages=[user("a"), {"role": "assistant", "content": "b"}, user("c")]
        )
        assert (response.status_code, response.json()["error"]["param"]) == (400, "messages")
        assert "Too chatty" in response.text


def test_a_schema_that_expands_without_bound_is_refused(server):
    bomb = {"allOf": [{"anyOf": [{"minLength": 1}, {"maxLength": 9}]}] * 40}
    response = server.post(CHAT, **HELLO, tools=[function("f", {"a": bomb})])
    assert (response.status_code, "expand" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "field"),
    [(CHAT, "messages"), ("/v1/responses", "input"), ("/v1/messages", "messages")],
)
def test_half_a_million_wrong_parts_are_refused_at_the_first(server, path, field):
    response = server.post(path, **{field: [user([1] * 490_000)]})
    assert (response.status_code, f"{field}[0].content[0]" in response.text) == (400, True)


def test_a_huge_text_is_counted_exactly_or_refused_in_json(server):
    text = "1," * 1_000_000
    assert (
        server.ok("/tokenize", prompt=text)["tokens"]
        == server.ok("/tokenize", prompt="1,")["tokens"] * 1_000_000
    )
    counts = [
        server.ok("/v1/messages/count_tokens", messages=[user(t)])["input_tokens"]
        for t in ("1,", text)
    ]
    assert counts[1] - counts[0] == len(text) - 2
    spaces = " " * (limits.BODY_BYTES - 100)
    assert "word break" in server.post("/tokenize", prompt=spaces).json()["error"]["message"]
    assert (
        server.post(CHAT, messages=[user(spaces)]).json()["error"]["code"]
        == "context_length_exceeded"
    )


def test_many_choices_of_a_large_grammar_are_refused(server):
    shape = answer({"enum": list(range(20_000))})
    assert server.post(CHAT, **HELLO, n=2, response_format=shape).status_code == 200
    assert server.post(CHAT, **HELLO, n=128, response_format=shape).json()["error"]["param"] == "n"


@given(st.text('\\",[{a', max_size=12), st.integers(0, 20))
def test_values_are_counted_wherever_a_slice_cuts_a_string(text, shift):
    def body(count):
        return json.dumps({"a": "a" * (SLICE - 7 - shift) + text, "b": [0] * count}).encode()

    assert bodies.parse(body(limits.JSON_VALUES - 2))
    with pytest.raises(ApiError, match="JSON values"):
        bodies.parse(body(limits.JSON_VALUES - 1))
