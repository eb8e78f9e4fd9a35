"""Wide, deep and chained schemas, through a real socket. Each reply is valid or a 400."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema_rs import Draft202012Validator

from parsers.schemas import limits
from parsers.schemas.normal import normalise
from parsers.schemas.parameters import Parameters
from tests.checkpoints import Scripted
from tests.serving import Server, answer, closed, user

CHAT = "/v1/chat/completions"
FLAG = {"type": "boolean"}
LINKS = {
    "alias": lambda link, width: link,
    "anyOf": lambda link, width: {"anyOf": [link, {"type": "null"}]},
    "allOf": lambda link, width: {"allOf": [link, {"title": "a"}]},
    "required": lambda link, width: closed(wide(width - 1)["properties"] | {"n": link}),
    "optional": lambda link, width: closed(wide(width - 1)["properties"] | {"n": link}, False),
    "items": lambda link, width: {"type": "array", "items": link, "minItems": 1, "maxItems": 1},
}


def wide(width, required=True):
    return closed({f"p{n}": FLAG for n in range(width)}, required)


def chained(length, kind, width=1, last=FLAG):
    links = {str(n): LINKS[kind]({"$ref": f"#/$defs/{n + 1}"}, width) for n in range(length - 1)}
    return closed({"a": {"$ref": "#/$defs/0"}}) | {"$defs": links | {str(length - 1): last}}


def holding(schema):
    return closed({"a": schema})


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Its prompts leave large tools out, so that they fit, and it writes no whitespace."""
    model = Scripted(tmp_path_factory.mktemp("roomy"), ["<tool_call>", "</tool_call>"])
    template = model.folder / "no_tools.jinja"
    template.write_text(
        "{% set shown = tools | tojson if tools else '' %}{{ shown if shown | length < 3000 else tools | length }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    )
    with Server(model, "--format", "hermes", "--chat-template", str(template)) as server:
        # With "n" a call's name comes first, so its arguments stream.
        server.leanings = {model.token(blank): -100 for blank in " \t\r\n"} | {model.token("n"): 40}
        yield server


def generate(server, schema, as_tool, strict, max_tokens=2500):
    """The status, and then the value if the reply is whole, or the error's message."""
    body = {"messages": [user("Hi")], "max_tokens": max_tokens, "logit_bias": server.leanings}
    if as_tool:
        tool = {"function": {"name": "f", "parameters": schema, "strict": strict}}
        body |= {"tools": [tool], "tool_choice": {"function": {"name": "f"}}}
    else:
        body["response_format"] = answer(schema, strict)
    with server.http.stream("POST", CHAT, json=body | {"stream": True}) as response:
        text = response.read().decode()
    if response.status_code != 200:
        return response.status_code, json.loads(text)["error"]["message"]
    chunks = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    assert "error" not in chunks[-1], chunks[-1]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    calls = [call["function"]["arguments"] for d in deltas for call in d.get("tool_calls", ())]
    written = "".join(calls if as_tool else [delta.get("content", "") for delta in deltas])
    assert written.startswith("{")
    if chunks[-1]["choices"][0]["finish_reason"] == "length":
        return 200, None
    value = json.loads(written)
    assert Draft202012Validator(schema).is_valid(value)
    return 200, value


SERVED = {
    "1,800 required properties": wide(1800),
    "2,000 optional properties": wide(2000, required=False),
    "50 references of 41 properties": chained(50, "required", 41),
    "200 references to objects": chained(200, "required"),
    "200 references to references": chained(200, "alias"),
    "40 prefixItems": holding(
        {"type": "array", "prefixItems": [FLAG] * 40, "minItems": 40, "items": False}
    ),
    "a constant list of 40": holding({"const": list(range(40))}),
    "maxItems of 2^32 - 1": holding({"type": "array", "items": FLAG, "maxItems": 2**32 - 1}),
    "maxLength of 2^63": holding({"type": "string", "maxLength": 2**63}),
    "a oneOf of 2,000 constants": holding({"oneOf": [{"const": n} for n in range(2000)]}),
    "the range of int64": holding({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
    "an enum of 30,000": holding({"enum": [f"value {n}" for n in range(30_000)]}),
}


@pytest.mark.parametrize(("as_tool", "strict"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("name", SERVED)
def test_a_large_schema_is_served(roomy, name, as_tool, strict):
    assert generate(roomy, SERVED[name], as_tool, strict, max_tokens=300)[0] == 200


@pytest.mark.parametrize("length", [2, 15, 16, 17, 18, 33, 70])
def test_a_part_that_can_hold_no_value_is_left_out_at_any_depth(roomy, length):
    assert generate(roomy, chained(length, "optional", last=False), as_tool=False, strict=True)[1]
    status, message = generate(roomy, chained(length, "required", last=False), False, True)
    assert (status, "no value can fit" in message) == (400, True)


def test_a_call_as_deep_as_its_schema_demands_is_delivered(roomy):
    assert generate(roomy, SERVED["200 references to objects"], as_tool=True, strict=True)[1]


LIMITED = {
    "properties": (limits.WIDTH, wide),
    "alternatives": (
        limits.ALTERNATIVES,
        lambda n: holding({"anyOf": [closed({f"p{k}": FLAG}) for k in range(n)]}),
    ),
    "different `$ref`s": (limits.DEFINITIONS, lambda n: chained(n, "optional")),
    "links": (limits.CHAIN, lambda n: chained(n + 1, "alias")),
    "characters": (limits.CONSTANT_LENGTH, lambda n: holding({"const": "a" * n})),
}


@pytest.mark.parametrize("as_tool", [True, False])
@pytest.mark.parametrize("name", LIMITED)
def test_each_limit_is_met_and_then_refused_by_name(roomy, name, as_tool):
    limit, schema = LIMITED[name]
    assert generate(roomy, schema(limit), as_tool, False, max_tokens=60)[0] == 200
    status, message = generate(roomy, schema(limit + 1), as_tool, False)
    assert (status, f"more than {limit} {name}" in message) == (400, True), message


def sizes(limit):
    return (
        st.integers(1, 12) | st.integers(1, limit) | st.sampled_from([limit - 1, limit, limit + 1])
    )


def nested(depth, kind, leaf):
    for _ in range(depth):
        leaf = LINKS[kind](leaf, 2)
    return leaf


LEAVES = st.one_of(
    st.builds(wide, sizes(limits.WIDTH), st.booleans()),
    st.builds(lambda n: {"enum": list(range(n))}, sizes(50_000)),
    st.builds(lambda n: {"const": [True] * n}, sizes(5000)),
    st.builds(
        lambda n, least: {
            "type": "array",
            "prefixItems": [FLAG] * n,
            "minItems": least,
            "items": False,
        },
        sizes(5000),
        st.integers(0, 1),
    ),
    st.builds(
        lambda n: {"anyOf": [closed({f"p{k}": FLAG}) for k in range(n)]}, sizes(limits.ALTERNATIVES)
    ),
    st.just({"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/0"}}]}),
)
KINDS = st.sampled_from(sorted(LINKS))
SCHEMAS = st.builds(
    chained,
    sizes(limits.CHAIN) | sizes(limits.DEFINITIONS),
    KINDS,
    st.integers(1, 3) | st.integers(1, 50),
    st.builds(nested, st.integers(0, 26), KINDS, LEAVES),
)


@settings(max_examples=40)
@given(SCHEMAS, st.booleans(), st.booleans())
def test_any_schema_gets_a_valid_reply_or_a_400(roomy, schema, as_tool, strict):
    status, outcome = generate(roomy, schema, as_tool, strict, max_tokens=400)
    assert status == 200 or (status == 400 and "more than" in outcome), outcome
    assert roomy.http.get("/health").status_code == 200


def test_a_schema_that_is_its_own_definition_is_relaxed_or_refused(roomy):
    schema = chained(3, "allOf", last={"$ref": "#/$defs/0"})
    status, message = generate(roomy, schema, as_tool=True, strict=True)
    assert (status, "without end" in message) == (400, True)
    tools = [{"function": {"name": "f", "parameters": schema}}]
    (adjustment,) = roomy.chat(messages=[user("Hi")], tools=tools, max_tokens=1)["adjustments"]
    assert "any object is taken" in adjustment["reason"]


def test_a_value_that_misfits_a_long_chain_is_judged_without_harm():
    """The library's own error for this one takes exponential time, and overflows the stack."""
    lists = {"type": "array", "items": {"$ref": "#/$defs/0"}}
    last = {"anyOf": [lists, lists | {"minItems": 1}]}
    parameters = Parameters(normalise(chained(limits.CHAIN // 2, "anyOf", last=last), strict=True))
    assert "`$ref`" in parameters.fault('{"a": ' + "[" * 60 + "1" + "]" * 60 + "}")
    for depth in (60, 900, 5000):
        assert parameters.fault('{"a": ' + "[" * depth + "]" * depth + "}") is None
