"""The worst request at each stated limit, for each route that takes it."""

import gzip
import json

from benchmarks.client import user
from benchmarks.race import passage
from parsers.schemas import limits as schema_limits
from server import limits
from tests.serving import answer, closed
from tests.test_limits import nested

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT, COMPLETIONS, TOKENIZE = "/v1/messages/count_tokens", "/v1/completions", "/tokenize"
INPUT_TOKENS = "/v1/responses/input_tokens"
ROOM = limits.BODY_BYTES - 1000
VALUES = limits.JSON_VALUES - 100
OBJECTS = limits.JSON_OBJECTS - 100
STRING = {"type": "string"}


def on_chat_routes(messages=None, tools=(), schema=None, strict=False, **more):
    """One conversation in each dialect. `tools` are pairs of a name and a schema."""
    messages = messages or [user("Hi")]
    more |= {"response_format": answer(schema, strict)} if schema else {}
    functions = [{"name": name, "parameters": own, "strict": strict} for name, own in tools]
    forced = {"tool_choice": "required"} if tools else {}
    chat = {"messages": messages, "tools": [{"function": f} for f in functions]} | forced | more
    claude = {"messages": messages, "tools": [{"name": n, "input_schema": s} for n, s in tools]}
    claude |= ({"tool_choice": {"type": "any"}} if tools else {}) | more
    responses = {"input": messages, "tools": functions} | forced | more
    return {CHAT: chat, TOKENIZE: chat, RESPONSES: responses, MESSAGES: claude, COUNT: claude}


def as_text(text):
    return on_chat_routes([user(text)]) | {
        COMPLETIONS: {"prompt": text},
        TOKENIZE: {"prompt": text},
    }


def as_schema(schema, strict=False):
    """Each is generated from for a while, so that its masks are built."""
    routes = on_chat_routes(tools=[("f", schema)], strict=strict, max_tokens=24)
    shape = {"response_format": answer(schema, strict), "max_tokens": 24}
    return routes | {COMPLETIONS: {"prompt": "Hi"} | shape}


def words(rng, count):
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=10)) for _ in range(count)]


def chain(rng, length, link):
    names = words(rng, length)
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}, names[n]) for n in range(length)}
    return closed({"a": {"$ref": "#/$defs/0"}}) | {"$defs": links | {str(length): STRING}}


def past_calls(arguments, count):
    calls = [
        {"id": str(n), "function": {"name": "f", "arguments": arguments}} for n in range(count)
    ]
    messages = [user("Hi"), {"role": "assistant", "tool_calls": calls}]
    return {CHAT: {"messages": messages}, TOKENIZE: {"messages": messages}}


def truncated(rng, length):
    """Counting makes the same cut as a response, without the minutes of prefill after it."""
    return {INPUT_TOKENS: {"input": turns(rng, length), "truncation": "auto"}}


def turns(rng, length):
    roles = "user", "assistant"
    return [
        {"role": roles[n % 2], "content": passage(rng, length)} for n in range(limits.MESSAGES - 1)
    ]


def many_choices(**more):
    body = {"n": limits.CHOICES, "max_tokens": 8, "ignore_eos": True} | more
    return {CHAT: {"messages": [user("Hi")]} | body, COMPLETIONS: {"prompt": "Hi"} | body}


# Each takes a random generator, so that eight of a kind share nothing that a cache would find.
CASES = {
    "body: prose": lambda rng: as_text(passage(rng, 50_000) * (ROOM // 52_000)),
    "body: a token a byte": lambda rng: as_text(
        "".join(f"{rng.random():.9f}," for _ in range(10_000)) * (ROOM // 120_000)
    ),
    "body: spaces": lambda rng: as_text(" " * ROOM),
    "body: control tokens": lambda rng: as_text("<|im_end|>" * (ROOM // 10)),
    "body: escapes": lambda rng: as_text("\ud83d," * (ROOM // 7)),
    "body: long numbers": lambda rng: on_chat_routes(
        extra=[10 ** (limits.INTEGER_DIGITS - 1)] * (ROOM // (limits.INTEGER_DIGITS + 1))
    ),
    "body: gzip": lambda rng: {
        CHAT: gzip.compress(json.dumps({"messages": [user("a " * (ROOM // 2))]}).encode())
    },
    "unbroken text": lambda rng: as_text(
        "1" * (limits.UNBROKEN_CHARACTERS - 500) + words(rng, 1)[0]
    ),
    "JSON values: wrong parts": lambda rng: on_chat_routes([user([1] * VALUES)]),
    "JSON values: text parts": lambda rng: on_chat_routes([user(["a"] * VALUES)]),
    "JSON objects: parts": lambda rng: on_chat_routes([user([{}] * OBJECTS), user("Hi")]),
    "JSON values: token ids": lambda rng: {
        "/detokenize": {"tokens": [5] * VALUES},
        COMPLETIONS: {"prompt": [5] * VALUES},
    },
    "metadata": lambda rng: {
        RESPONSES: {
            "input": "Hi",
            "stream": True,
            "metadata": dict.fromkeys(words(rng, limits.METADATA), "a" * limits.METADATA),
        }
    },
    "JSON values: in arguments": lambda rng: past_calls(
        json.dumps({"a": [[]] * (VALUES // 2)}), 14
    ),
    "JSON objects: calls": lambda rng: past_calls("{}", OBJECTS // 2),
    "JSON depth": lambda rng: on_chat_routes(
        extra=[nested(limits.JSON_DEPTH - 2)] * (VALUES // 64)
    ),
    "messages": lambda rng: on_chat_routes(turns(rng, 1500)),
    "truncation: long rounds": lambda rng: truncated(rng, 1500),
    "truncation: short rounds": lambda rng: truncated(rng, 20),
    "tools": lambda rng: on_chat_routes(
        tools=[(name, {"properties": {}}) for name in words(rng, limits.TOOLS)]
    ),
    "tools: all the schema bytes": lambda rng: on_chat_routes(
        tools=[
            (name * 12, closed(dict.fromkeys(words(rng, 80), STRING)))
            for name in words(rng, limits.TOOLS)
        ]
    ),
    "schema: properties": lambda rng: as_schema(
        closed(dict.fromkeys(words(rng, schema_limits.WIDTH), STRING), required=False), strict=True
    ),
    "schema: alternatives": lambda rng: as_schema(
        closed(
            {
                "a": {
                    "anyOf": [
                        {"properties": {w: STRING}} for w in words(rng, schema_limits.ALTERNATIVES)
                    ]
                }
            }
        )
    ),
    "schema: enum": lambda rng: as_schema(closed({"a": {"enum": words(rng, 140_000)}})),
    "schema: constant": lambda rng: as_schema(
        closed({"a": {"const": "".join(words(rng, schema_limits.CONSTANT_LENGTH // 10))}})
    ),
    "schema: definitions": lambda rng: as_schema(
        chain(rng, schema_limits.DEFINITIONS - 1, lambda link, name: closed({name: link}))
    ),
    "schema: chain": lambda rng: as_schema(
        chain(rng, schema_limits.CHAIN - 1, lambda link, _: link)
    ),
    "schema: parts": lambda rng: as_schema(
        closed({"a": {"allOf": [{"anyOf": [{"minLength": 1}, {"maxLength": 9}]}] * 40}})
    ),
    "schema: patterns": lambda rng: as_schema(
        closed({w: {"pattern": rf"{w}\p{{L}}{{200}}"} for w in words(rng, 100)})
    ),
    "schema: a slow pattern": lambda rng: as_schema(
        closed({"a": {"pattern": f"[a-m].{{40}}[n-z].{{40}}{words(rng, 1)[0]}"}})
    ),
    "n": lambda rng: many_choices(),
    "n, with logprobs": lambda rng: many_choices(logprobs=1, top_logprobs=limits.TOP_LOGPROBS),
    "n, with a wide schema": lambda rng: many_choices(
        response_format=answer(closed(dict.fromkeys(words(rng, 440), STRING), required=False)),
        ignore_eos=False,
        max_tokens=3,
    ),
    "prompts": lambda rng: {
        COMPLETIONS: {
            "prompt": [passage(rng, 100) for _ in range(limits.CHOICES)],
            "echo": True,
            "logprobs": 20,
        }
    },
    "stops and biases": lambda rng: many_choices(
        stop=["".join(words(rng, limits.STOP_LENGTH // 10)) for _ in range(limits.STOPS)],
        logit_bias=dict.fromkeys(range(limits.LOGIT_BIASES), 1),
        stop_token_ids=list(range(9000, 9000 + limits.LOGIT_BIASES)),
    ),
}
