import json
import random
from itertools import takewhile

import pytest
from jsonschema import Draft202012Validator

from parsers.events import Call, fold
from parsers.formats import FORMATS
from parsers.schemas import SchemaError, Tool
from parsers.schemas.normal import normalise
from parsers.writer import write_calls
from server import limits
from tests.reading import CASES, Guided, calls, typed

# Their frames are malformed on purpose, or they end in a way that steering or the parser handles.
NOT_GRAMMATICAL = ("suppressed", "recovery", "harmony-cut-off", "deepseek_v3-missing-end")
NOTATIONS = ["hermes", "qwen_xml", "glm47", "lfm2", "gemma4", "kimi_k3", "deepseek_dsml"]


def obj(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def written(name, *arguments, tool="f"):
    return write_calls(FORMATS[name], [Call(tool, json.dumps(own)) for own in arguments])


@pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", FORMATS)
def test_good_output_is_accepted_unchanged(name, as_tokens):
    for case in CASES:
        # Where GLM's closer is text, the grammar has the model write it after a number.
        skipped = NOT_GRAMMATICAL if as_tokens else (*NOT_GRAMMATICAL, "glm45-miss", "glm47-miss")
        if case["format"] == name and not any(word in case["id"] for word in skipped):
            tools = [
                Tool(t["function"]["name"], t["function"]["parameters"]) for t in case["tools"]
            ]
            expect = case["expect"]
            only_calls = (
                expect["tool_calls"] and not expect["content"] and "stripped" not in case["id"]
            )
            for required in (False, True) if only_calls else (False,):
                guided = Guided(
                    name, tools, required, as_tokens=as_tokens, thinking=case["thinking"]
                )
                assert guided.accepts(case["text"]), (case["id"], required)
                assert typed(calls(fold(guided.events))) == typed(
                    [list(c.values()) for c in expect["tool_calls"]]
                )


RICH = obj(
    ["mode", "count", "tree"],
    mode={"enum": ["fast", "faster", 'q"uote']},
    count={"type": "integer", "minimum": 3, "maximum": 70},
    ratio={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    code={"type": "string", "pattern": "^[A-Z]{2}-\\d$"},
    note={"type": ["string", "null"], "minLength": 1, "maxLength": 4},
    flags={"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    tree={"$ref": "#/$defs/tree"},
) | {
    "$defs": {
        "tree": obj(["n"], n={"const": 1}, next={"$ref": "#/$defs/tree"})
        | {"additionalProperties": False}
    }
}


@pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_is_a_valid_call(name, as_tokens):
    schemas = {"f": RICH, "f.g": obj(["text"], text={"type": "string"}), "h": obj()}
    guided = Guided(name, [Tool(*item) for item in schemas.items()], True, as_tokens=as_tokens)
    rng, finished = random.Random(name), 0
    for _ in range(12):
        if turn := guided.wander(rng):
            finished += 1
            assert turn.calls
            assert (turn.rejected, turn.content.strip()) == ([], "")
            for tool, arguments in calls(turn):
                Draft202012Validator(schemas[tool] | {"additionalProperties": False}).validate(
                    arguments
                )
    assert finished >= 3


@pytest.mark.parametrize("name", FORMATS)
def test_tool_choice(name):
    tools = [Tool("f", obj(["a"], a={"type": "integer"}))]
    one, two, wrong = (
        written(name, {"a": 1}),
        written(name, {"a": 1}, {"a": 2}),
        written(name, {"a": "x"}),
    )
    headers = {
        "inkling": "<|content_text|>",
        "harmony": "<|channel|>final<|message|>",
        "atem": " to=user<|message|>",
    }
    prose, answer = headers.get(name, "") + "Hello.", headers.get(name, "") + '{"b": [1]}'
    texts = one, two, wrong, prose, answer

    def accepted(**demands):
        guided = Guided(name, **{"tools": tools} | demands)
        return [int(guided.accepts(text)) for text in texts]

    assert accepted() == [1, 1, 0, 1, 1]
    assert accepted(required=True) == [1, 1, 0, 0, 0]
    assert accepted(parallel=False) == [1, 0, 0, 1, 1]
    assert accepted(required=True, parallel=False) == [1, 0, 0, 0, 0]
    assert accepted(answer=obj(["b"])) == [1, 1, 0, 0, 1]
    assert accepted(tools=[], answer=obj(["b"])) == [0, 0, 0, 0, 1]
    # With no opener, text that names no tool is only text.
    assert Guided(name, tools).accepts(written(name, {"a": 1}, tool="g")) == (
        name in ("json", "llama3_json", "pythonic")
    )
    if thinking := FORMATS[name].thinking:
        thought = (
            thinking.opener
            + "Hm."
            + (FORMATS[name].messages.between if FORMATS[name].messages else thinking.closer)
        )
        assert Guided(name, tools, True).accepts(thought + one)
        assert Guided(name, answer=obj(["b"])).accepts(thought + answer)


PETS = [
    obj(["kind"], kind={"const": kind}, n={"type": of})
    for kind, of in (("cat", "integer"), ("dog", "string"))
]


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, ["", " a\n", "é😀\\\"'"], []),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "ééé"], ["a", "abcd"]),
        ({"type": "string", "minLength": 1}, ["a"], [""]),
        ({"anyOf": [{}, {"type": "null"}]}, ["word", None, [1]], []),
        ({"allOf": [{"description": "d"}, {"type": "string"}]}, ["12"], []),
        ({"type": "string", "pattern": "^a|b$"}, ["ax", "xb"], ["xa"]),
        ({"type": "number", "minimum": 0, "maximum": 5}, [0, 4.5, 1e-7], [-1, 5.5, 1e20]),
        (
            {"type": "integer", "multipleOf": 5, "minimum": 5, "exclusiveMinimum": True},
            [10],
            [5, 11, 1.5],
        ),
        ({"type": "integer", "nullable": True}, [None, 10**30], [True]),
        ({"enum": [1, None, [2, {"a": "b"}]]}, [1, None, [2, {"a": "b"}]], [2, [2]]),
        ({"type": "string", "enum": ["a", "bcd"], "minLength": 2}, ["bcd"], ["a"]),
        (
            {
                "type": "array",
                "prefixItems": [{"type": "integer"}, {"type": "string"}],
                "items": False,
                "minItems": 1,
            },
            [[1], [1, "a"]],
            [[], ["a"], [1, "a", 2]],
        ),
        (
            {"type": "object", "additionalProperties": {"type": "integer"}},
            [{}, {"x": 1, "y": 2}],
            [{"x": "1"}],
        ),
        (
            obj(["a"], a={"type": "integer"}, b={"type": "null"}),
            [{"b": None, "z": [1], "a": 1}],
            [{"b": None}, {"a": "1"}],
        ),
        (
            {"allOf": [obj(["a"], a={"minimum": 1}), obj(["b"], a={"type": "integer"})]},
            [{"b": 0, "a": 1}],
            [{"a": 1}, {"a": 0, "b": 0}],
        ),
        (
            {"oneOf": PETS},
            [{"n": 1, "kind": "cat"}, {"kind": "dog", "n": "x"}],
            [{"kind": "cat", "n": "x"}],
        ),
    ],
)
def test_keywords_are_enforced_in_every_notation(name, schema, good, bad):
    guided = Guided(name, [Tool("f", obj(["v"], v=schema))], True)
    for value in good:
        assert guided.accepts(written(name, {"v": value})), value
        assert typed(calls(fold(guided.events))) == typed([("f", {"v": value})])
    assert not any(guided.accepts(written(name, {"v": value})) for value in bad)
    Guided(name, [Tool("f", obj(["v"], v=schema), strict=True)])


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("count", [3, 70, 700])
def test_keys_come_in_any_order_unless_strict(name, count):
    schema = obj(["k0", "k2"], **{f"k{i}": {"type": "integer"} for i in range(count)})
    forwards, backwards = (
        {"k0": 0, "k2": 2, f"k{count - 1}": 1},
        {f"k{count - 1}": 1, "k2": 2, "k0": 0},
    )
    loose, strict = (Guided(name, [Tool("f", schema, strict=flag)]) for flag in (False, True))
    texts = [
        written(name, own) for own in (forwards, backwards, {"k0": 0}, forwards | {"other": 1})
    ]
    assert list(map(loose.accepts, texts)) == [True, True, False, False]
    assert list(map(strict.accepts, texts)) == [True, False, False, False]


def test_whitespace_is_the_models_own_but_bounded():
    guided = Guided(
        "hermes",
        [
            Tool(
                "f",
                obj(a={"type": "array"}, b={"type": "integer"})
                | {"x-guidance": {"whitespace_pattern": "x*"}},
            )
        ],
    )
    call = {"name": "f", "arguments": {"a": [1, {"c": []}], "b": 2}}
    for options in ({"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert guided.accepts(f"<tool_call>{json.dumps(call, **options)}</tool_call>")
    assert not guided.accepts(f"<tool_call>{json.dumps(call, indent=100)}</tool_call>")
    assert not guided.accepts('<tool_call>{"name": "f", "arguments": {"b": 1, "b": 2}}</tool_call>')


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_value_cannot_end_early_by_passing_its_closer_off_as_data(name):
    guided = Guided(name, [Tool("f", obj(["v"], v={"type": "string", "minLength": 1}))], True)
    text = guided.words.markers.seal(written(name, {"v": ""}))
    taken = list(takewhile(guided.take, guided.words.encode(text)))
    assert taken
    assert not fold(guided.events).calls


def test_python_may_have_trailing_commas():
    guided = Guided("lfm2", [Tool("f", obj(a={"type": "array"}, b={"type": "integer"}))])
    assert guided.accepts("<|tool_call_start|>[\n  f(a=[1, 2,], ),\n]<|tool_call_end|>")


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        (
            "uniqueItems",
            {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
            [1, 1],
            ["a"],
        ),
        ("not", {"type": "integer", "minimum": 1, "not": {"const": 2}}, 2, 0),
        ("pattern", {"type": "string", "pattern": "(?=a)", "maxLength": 2}, "b", "bbb"),
        ("format", {"type": "string", "format": "colour", "minLength": 2}, "bb", "b"),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, [1]),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
def test_only_the_keyword_that_cannot_be_enforced_is_relaxed(name, keyword, schema, good, bad):
    guided = Guided(name, [Tool("f", obj(["v"], v=schema))])
    assert guided.accepts(written(name, {"v": good}))
    assert not guided.accepts(written(name, {"v": bad}))
    with pytest.raises(SchemaError, match=f"tool `f`.*`{keyword}`"):
        Guided(name, [Tool("f", obj(v=schema), strict=True)])


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (obj(a={"$ref": "#/$defs/gone"}), "leads to nothing"),
        (obj(a={"$ref": "http://127.0.0.1:9/schema"}), "leads to nothing"),
        (obj(a={"type": "str"}), "#/properties/a/type"),
        (obj(a={"minLength": -1}), "whole number"),
        (obj(a={"pattern": "(unclosed"}), "regular expression"),
        (obj(a="string"), "must be a schema"),
        ({"required": "a"}, "an array"),
        ({"anyOf": []}, "non-empty"),
    ],
)
def test_an_invalid_schema_is_refused(schema, reason):
    with pytest.raises(SchemaError, match=reason):
        normalise(schema, strict=True)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "string"}, "no object can fit"),
        (obj(["a"], a={"type": "integer", "minimum": 2, "maximum": 1}), "no object can fit"),
        ({"$ref": "#"}, "without end"),
        (obj(a={"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 9}]}] * 30}), "expand to more"),
    ],
)
def test_a_schema_that_nothing_fits_or_that_explodes_is_refused(schema, reason):
    with pytest.raises(SchemaError, match=reason):
        Guided("hermes", [Tool("f", schema, strict=True)])


def test_markers_inside_a_json_answer_are_text():
    guided = Guided("smollm2", [Tool("f", obj())], answer={"type": "object"})
    assert guided.accepts(answer := '{"a": "<tool_call>[]"}')
    assert fold(guided.events).content == answer


@pytest.mark.parametrize("name", NOTATIONS)
def test_the_most_tools_allowed_can_be_masked(name):
    tools = [Tool(f"tool_{i}", obj(**{f"k{i}": {"type": "string"}})) for i in range(limits.TOOLS)]
    guided = Guided(name, tools)
    for token in guided.words.encode(
        guided.words.markers.seal(written(name, {"k7": "a"}, tool="tool_7"))
    ):
        assert guided.guide.allowed(in_call=True)[token // 8] >> token % 8 & 1
        assert guided.take(token)
