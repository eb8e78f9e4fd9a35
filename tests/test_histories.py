"""Drawn histories and schemas, through every template."""

import json
import random
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsers.derivation.recognition import parse_turn
from parsers.derivation.specimens import RESULT, USER, after, between
from parsers.events import CallEnd, fold
from parsers.schemas import Tool, type_of
from server.conversation import Conversation, Message, PastCall
from server.prompt.call_ids import CallIds
from server.prompt.effort import EFFORTS
from server.prompt.probes import USER_TURN
from tests.reading import calls, typed
from tests.templates import FILES, last_marker_onwards, loaded
from tests.test_parser import KEYS, VALUES

each_template = pytest.mark.parametrize("name", FILES)
KEYWORDS = ["type", "description", "properties", "required", "items", "nullable", "enum"]
LEAVES = [
    *({}, True, {"type": "string"}, {"type": ["integer", "null"]}, {"type": "object"}),
    *({"type": "array"}, {"type": "integer", "enum": [1, 2], "default": 1}, {"const": None}),
    *({"type": "boolean", "description": None}, {"type": "str"}, {"$ref": "#/gone"}),
]


class Words:
    """Hands out words that no template has, and remembers them."""

    def __init__(self):
        self.all, self._numbers = [], count()

    def new(self):
        self.all.append(f"word{next(self._numbers)}x")
        return self.all[-1]


def draw_object(rng, words, definitions, depth):
    names = [words.new() for _ in range(rng.randint(0, 2))]
    properties = {name: draw_schema(rng, words, definitions, depth + 1) for name in names}
    if rng.random() < 0.4:  # A parameter with such a name is known by the one inside it.
        properties[rng.choice(KEYWORDS)] = {
            "type": "object",
            "properties": {words.new(): {"type": "string"}},
        }
    required = {"required": names[:1]} if rng.random() < 0.5 else {}
    return {"type": "object", "properties": properties, **required}


def draw_schema(rng, words, definitions, depth):
    if rng.random() < 0.2:
        choice = {"type": "string", "enum": [words.new()]}
        return rng.choice(
            [
                choice,
                {"anyOf": [choice, {"type": "null"}]},
                {"type": "array", "items": choice},
                {"const": choice["enum"][0]},
            ]
        )
    kind = rng.choice(["leaf", "leaf", "object", "array", "reference", "anyOf", "oneOf", "allOf"])
    if kind == "leaf" or depth > 2:
        return rng.choice(LEAVES)
    inner = draw_object(rng, words, definitions, depth)
    if kind == "reference":
        name = f"Part{len(definitions)}"
        definitions[name] = inner
        if rng.random() < 0.3:
            inner["properties"][words.new()] = {"$ref": f"#/$defs/{name}"}
        return {"$ref": f"#/$defs/{name}"}
    if kind == "array":
        return {"type": "array", "items": inner}
    if kind == "object":
        return inner
    return {kind: [inner] if kind == "allOf" else [inner, {"type": rng.choice(["null", "string"])}]}


def draw_tool(rng, words):
    definitions = {}
    schema = draw_object(rng, words, definitions, 0)
    if rng.random() < 0.15:
        schema = {"anyOf": [schema, draw_object(rng, words, definitions, 1)]}
    description = words.new() if rng.random() < 0.7 else ""
    return Tool(words.new(), schema | ({"$defs": definitions} if definitions else {}), description)


def draw_messages(rng, words, format):
    messages, ids = [], ["stray"]
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "user", "assistant", "calls", "calls", "tool", "tool"])
        content = words.new() if rng.random() < 0.8 else ""
        if role == "calls":
            made = []
            for index in range(rng.randint(1, 2)):
                name = words.new()
                ids.append(rng.choice([CallIds(format, []).new(name, index), f"toolu_{name}", ""]))
                arguments = rng.choice(['{"a": "%s"}', '{"a":["%s"]}', '{"a": "%s', "%s"])
                made.append(PastCall(ids[-1], name, arguments % words.new()))
            messages.append(Message("assistant", content, rng.choice(["", "Hm."]), tuple(made)))
        else:
            messages.append(Message(role, content, call_id=rng.choice(ids)))
    return messages


def open_turns(own, effort):
    """How the template's own prompts end: after a user, and after a tool's result."""
    variables = own.probes.efforts.variables(effort, None)
    tools = [
        {
            "type": "function",
            "function": {
                "name": "f",
                "description": "",
                "parameters": {"type": "object", "properties": {}},
            },
        }
    ]
    endings = []
    for turns, last in (([USER_TURN], USER), (own.probes.round(), RESULT)):
        for shown in (tools, None):
            endings.append(after(own.template.attempt(turns, shown, variables), last))
    return tuple(last_marker_onwards(ending) for ending in endings if ending)


@each_template
@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([None, *EFFORTS]))
def test_any_history_is_shown_whole_and_ends_in_an_open_turn(name, seed, effort):
    own, words, rng = loaded(name), Words(), random.Random(seed)
    tools = [draw_tool(rng, words) for _ in range(rng.randint(0, 2))]
    messages = draw_messages(rng, words, own.format)
    prompt = own.text(Conversation(messages, tools, effort=effort))
    assert [word for word in words.all if word not in prompt] == []
    assert prompt.endswith(open_turns(own, effort))


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {k: schema_of(item) for k, item in value.items()}}
    if isinstance(value, list) and value:
        return {"type": "array", "prefixItems": list(map(schema_of, value))}
    return {"type": type_of(value)}


@each_template
@settings(max_examples=15)
@given(
    st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=2),
    st.sampled_from(["", "Let me see."]),
    st.sampled_from(["", "My plan."]),
)
def test_a_turn_of_ours_comes_back_unchanged(name, arguments, content, thought):
    own = loaded(name)
    ids, names = CallIds(own.format, []), ["find", "look_up"][: len(arguments)]
    made, tools = [], []
    for index, (tool, values) in enumerate(zip(names, arguments, strict=True)):
        made.append(PastCall(ids.new(tool, index), tool, json.dumps(values, ensure_ascii=False)))
        tools.append(Tool(tool, schema_of(values)))
    results = [Message("tool", RESULT, call_id=call.id) for call in made]
    messages = [
        Message("user", USER),
        Message("assistant", content, thought, tuple(made)),
        *results,
    ]
    prompt = own.text(Conversation(messages, tools, thinking=True))

    schemas = {tool.name: tool.parameters for tool in tools}
    events = parse_turn(own.format, own.specimens, between(prompt, USER, RESULT), schemas)
    last_call = max(at for at, event in enumerate(events) if isinstance(event, CallEnd))
    turn = fold(events[: last_call + 1])
    expected = list(zip(names, arguments, strict=True))
    if own.specimens.call and not own.specimens.two_calls:  # The second follows the first result.
        expected = expected[:1]
    assert typed(calls(turn)) == typed(expected)
    assert turn.content.strip() == content
    assert turn.reasoning.strip() == (thought if thought in prompt else "")


@each_template
def test_an_optional_parameters_type_is_shown(name):
    def prompt(kind):
        properties = {"a": {"anyOf": [{"type": kind}, {"type": "null"}]}}
        tool = Tool("f", {"type": "object", "properties": properties})
        return loaded(name).text(Conversation([Message("user", "Hi")], [tool]))

    assert prompt("integer") != prompt("string")
