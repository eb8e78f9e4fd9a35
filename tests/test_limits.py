"""Bad and oversized input, through a real socket."""

import json
import socket

import pytest

from server import limits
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


def test_a_body_that_never_ends_is_refused(hermes_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from server import limits; limits.BODY_SECONDS = 1")
    with (
        Server(hermes_model, env={"PYTHONPATH": str(tmp_path)}) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=30) as client,
    ):
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: 99\r\n\r\n{{".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 408")
