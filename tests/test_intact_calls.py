"""Arguments and answers arrive as the model wrote them, and a call counts only if it fits."""

import json
import random
from functools import cache

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from parsers.events import Call, CallArguments, CallStart, fold
from parsers.formats import FORMATS
from parsers.parser import Parser
from parsers.schemas import SchemaError, Tool
from parsers.shapes import Named, Tags
from parsers.writer import write_calls
from tests.reading import Guided, calls, read, typed
from tests.test_grammar import NOTATIONS, obj, written

TAGGED = [
    name
    for name, format in FORMATS.items()
    if isinstance(body := format.frames[0].bodies[0], Named) and isinstance(body.arguments, Tags)
]
TWO_STRINGS = obj(["a", "b"], a={"type": "string"}, b={"type": "string"})
as_tokens_or_text = pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "text"])


@as_tokens_or_text
@pytest.mark.parametrize("name", TAGGED)
@settings(max_examples=15)
@given(st.data())
def test_a_value_may_hold_its_own_closing_tag(name, as_tokens, data):
    frame = FORMATS[name].frames[0]
    closer = frame.bodies[0].arguments.closer
    parts = st.lists(
        st.sampled_from([closer, closer, closer[:-1], "\n", '"', "x", " ", "<"]), max_size=5
    )
    arguments = {key: "".join(data.draw(parts)) for key in "ab"}
    text = written(name, arguments)
    assert calls(read(name, text, {"f": TWO_STRINGS}, 1)) == [("f", arguments)]
    # Where the tag is part text and part control token, a model cannot mean it as data.
    guided = Guided(name, [Tool("f", TWO_STRINGS)], as_tokens=as_tokens)
    sealed = guided.words.markers.seal(closer)
    if sealed == closer or len(sealed) == 1:
        assert guided.accepts(text)
        assert calls(fold(guided.events)) == [("f", arguments)]


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_that_ends_the_call_too_soon_makes_no_call(name):
    guided = Guided(name, [Tool("f", TWO_STRINGS)], as_tokens=False)
    assert not guided.accepts(written(name, {"a": "1"}))
    assert fold(guided.events + guided.parser.finish()).calls == []


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<think>a</think>Strip <think>.*</think> first.", "a", "Strip <think>.*</think> first."),
        ("Use `<think>` tags.", "", "Use `<think>` tags."),
        ("\n<think>a</think>b", "a", "\nb"),
    ],
)
@as_tokens_or_text
def test_a_thought_marker_in_an_answer_is_text(text, reasoning, content, as_tokens):
    guided = Guided("hermes", [Tool("f", obj())], as_tokens=as_tokens)
    assert guided.accepts(text)
    assert (fold(guided.events).reasoning, fold(guided.events).content) == (reasoning, content)


@as_tokens_or_text
@pytest.mark.parametrize("name", ["qwen_xml", "seed_oss", "kimi_k2", "deepseek_v31", "minimax_m2"])
def test_a_call_without_its_opener_is_a_call_under_the_same_grammar(name, as_tokens):
    frame = FORMATS[name].frames[0]
    guided = Guided(name, [Tool("f", obj(["n"], n={"type": "integer"}))], as_tokens=as_tokens)
    good, bad = (written(name, {"n": n}).removeprefix(frame.opener) for n in (1, "x"))
    for text in (good, good.removesuffix(frame.closer)):
        assert guided.accepts(f"Now:{text}")
        turn = fold(guided.events)
        assert (turn.content.strip(), calls(turn)) == ("Now:", [("f", {"n": 1})])
    assert not guided.accepts(bad)


def test_an_answer_may_quote_a_calls_first_tag():
    guided = Guided("qwen_xml", [Tool("f", obj())])
    assert guided.accepts(text := "Write <function=f> or <function=g>\n<parameter=a> there.")
    assert (fold(guided.events).content, fold(guided.events).calls) == (text, [])


def test_text_in_a_calls_shape_that_does_not_fit_streams_as_text_alone():
    text = '{"arguments": {"city": 1}, "name": "f"}'
    parser = Parser(FORMATS["json"], {"f": obj(city={"type": "string"})}, guided=True)
    events = [event for character in text for event in parser.feed(character)] + parser.finish()
    assert fold(events).content == text
    assert not any(isinstance(event, CallStart) for event in events)


def test_a_call_that_does_not_fit_is_rejected_and_never_streamed_whole():
    parser = Parser(FORMATS["hermes"], {"f": obj(n={"type": "integer"})}, guided=True)
    events = parser.feed(written("hermes", {"n": "x"})) + parser.finish()
    assert (fold(events).calls, "#/n" in fold(events).rejected[0].reason) == ([], True)
    assert "".join(e.text for e in events if isinstance(e, CallArguments)) == '{"n": "x"'


STRINGS = {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"anyOf": [{"type": "string"}, STRINGS]}, ["[1, 2]", ["1"]], []),
        ({"enum": [[1], ["a"]], "items": {"type": "string"}}, [["a"]], [[1]]),
        (
            {"allOf": [{"type": "array", "prefixItems": [{"minLength": 2}]}, STRINGS]},
            [["ab", "c"]],
            [[1], ["a"]],
        ),
        (
            {"type": "string", "format": "date"},
            ["2020-02-29", "2000-02-29"],
            ["2021-02-29", "1900-02-29", "2020-04-31"],
        ),
    ],
)
def test_strict_arguments_are_valid(name, schema, good, bad):
    guided = Guided(name, [Tool("f", obj(["v"], v=schema), strict=True)], True)
    for value in good:
        assert guided.accepts(written(name, {"v": value})), value
        assert typed(calls(fold(guided.events))) == typed([("f", {"v": value})])
    assert not any(guided.accepts(written(name, {"v": value})) for value in bad)


LEAVES = st.sampled_from(
    [
        *({"type": kind} for kind in ("string", "integer", "number", "boolean", "null")),
        {"type": "string", "minLength": 1, "maxLength": 3},
        {"type": "string", "format": "date"},
        {"type": "string", "pattern": "^[0-9]{2}$"},
        {"type": "integer", "minimum": 2, "maximum": 11},
        {"enum": ["1", "true", 2, None, [1], ["a"]]},
    ]
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(lambda item: {"type": "array", "items": item, "maxItems": 2}, inner),
        st.builds(lambda item: {"type": "array", "prefixItems": [item], "maxItems": 2}, inner),
        st.builds(lambda item: obj(["k"], k=item) | {"additionalProperties": False}, inner),
        st.builds(
            lambda a, b, key: {key: [a, b]},
            inner,
            inner,
            st.sampled_from(["anyOf", "anyOf", "allOf"]),
        ),
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("name", NOTATIONS)
@given(SCHEMAS, st.booleans())
def test_whatever_a_strict_grammar_allows_is_valid(name, value, as_tokens):
    schema = obj(["v"], v=value) | {"additionalProperties": False}
    try:
        guided = Guided(name, [Tool("f", schema, strict=True)], True, False, as_tokens=as_tokens)
    except SchemaError as error:
        assert "fit" in str(error) or "cannot be enforced" in str(error)
        return
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    rng = random.Random(json.dumps(value))
    for turn in filter(None, (guided.wander(rng, 400) for _ in range(2))):
        assert not turn.rejected
        ((_, arguments),) = calls(turn)
        validator.validate(arguments)


@pytest.mark.parametrize("name", NOTATIONS)
def test_outside_strict_a_format_changes_no_value(name):
    arguments = {"u": "https://example.org/a?f[x]=1", "d": "tomorrow"}
    schema = obj(u={"type": "string", "format": "uri"}, d={"type": "string", "format": "date"})
    guided = Guided(name, [Tool("f", schema)])
    assert guided.accepts(write_calls(FORMATS[name], [Call("f", json.dumps(arguments))]))
    assert calls(fold(guided.events)) == [("f", arguments)]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/definitions/Gone"}, [1]),
        ({"type": "str"}, "a"),
        ("string", "a"),
        ({"type": "array", "items": {"type": "string"}, "enum": ["x"]}, ["x"]),
        ({"type": "integer", "minimum": 2, "maximum": 1}, 5),
        ({"type": "string", "pattern": "(unclosed", "required": True}, "a"),
        ({"type": "object", "properties": []}, {"a": 1}),
        ({"allOf": [{"type": "string"}, {"type": "integer"}]}, "a"),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
def test_a_sloppy_schema_is_relaxed_and_listed_unless_strict(name, schema, value):
    guided = Guided(name, [Tool("f", obj(["v"], v=schema))])
    assert guided.accepts(written(name, {"v": value}))
    assert calls(fold(guided.events)) == [("f", {"v": value})]
    assert guided.relaxations["f"]
    with pytest.raises(SchemaError):
        Guided(name, [Tool("f", obj(["v"], v=schema), strict=True)])


@pytest.mark.parametrize(
    "more",
    [
        {"patternProperties": {"^x": {"type": "integer"}}},
        {"if": obj(["k"]), "then": obj(["x"], x={"type": "integer"})},
    ],
)
def test_relaxing_a_keyword_bars_no_argument_that_it_allowed(more):
    guided = Guided("hermes", [Tool("f", obj(k={"type": "string"}) | more)])
    assert guided.accepts(written("hermes", {"k": "a", "x": 1}))
    assert calls(fold(guided.events)) == [("f", {"k": "a", "x": 1})]


@as_tokens_or_text
def test_gemmas_bare_keys_may_hold_colons(as_tokens):
    arguments = {"og:title": "a:b", "n": 1, "x:y": True}
    guided = Guided(
        "gemma4", [Tool("f", obj(**dict.fromkeys(arguments, True)))], as_tokens=as_tokens
    )
    assert guided.accepts(written("gemma4", arguments))
    assert calls(fold(guided.events)) == [("f", arguments)]


@pytest.mark.parametrize(
    "pattern",
    [
        "^.+$",
        "^[^/]+$",
        r"^\S{1,3}$",
        r"^\p{L}+$",
        "^[a-zà-ÿ]+$",
        "ü",
        r'^(?:\w|\u00e9|")*$',
        r"^a/\d?.$",
        "^[a-z]+$",
    ],
)
@settings(max_examples=60)
@given(st.text('aü/é"\\\n 語😀×1', max_size=4), st.booleans())
def test_under_a_pattern_a_character_may_be_escaped(pattern, text, as_ascii):
    guided = patterned(pattern)
    call = write_calls(
        FORMATS["hermes"], [Call("f", json.dumps({"v": text}, ensure_ascii=as_ascii))]
    )
    fits = regex.search(pattern.replace(r"\w", "[A-Za-z0-9_]").replace("$", r"\Z"), text)
    assert guided.accepts(call) == bool(fits)


@cache
def patterned(pattern):
    return Guided(
        "hermes", [Tool("f", obj(["v"], v={"type": "string", "pattern": pattern}), strict=True)]
    )


@as_tokens_or_text
@pytest.mark.parametrize("name", ["qwen_xml", "seed_oss", "minimax_m2", "atem", "step3"])
@settings(max_examples=25)
@given(st.data())
def test_a_value_may_hold_its_closing_tag_and_the_calls_end(name, as_tokens, data):
    body = FORMATS[name].frames[0].bodies[0]
    closer = body.arguments.closer
    parts = [closer + body.end, closer + body.end.strip(), closer, "\n", '"', "<other/>"]
    values = st.lists(st.sampled_from(parts), max_size=4).map("".join)
    first, second = ({key: data.draw(values) for key in "ab"} for _ in range(2))
    text, expected = written(name, first, second), [("f", first), ("f", second)]
    assert calls(read(name, text, {"f": TWO_STRINGS}, 1)) == expected
    guided = Guided(name, [Tool("f", TWO_STRINGS)], as_tokens=as_tokens)
    assert guided.accepts(text)
    assert calls(fold(guided.events)) == expected


def test_words_after_a_frame_that_was_left_open_are_no_value():
    call = written("qwen_xml", {"a": "1"}).removesuffix("</tool_call>")
    turn = read("qwen_xml", f"{call}And:{call}Done.", {"f": TWO_STRINGS}, 1)
    assert (calls(turn), turn.content) == ([("f", {"a": "1"})] * 2, "And:Done.")


@as_tokens_or_text
def test_a_call_that_closes_too_soon_is_made_to_go_on(as_tokens):
    guided = Guided("qwen_xml", [Tool("f", TWO_STRINGS)], as_tokens=as_tokens)
    rest = "\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>"
    assert guided.accepts(written("qwen_xml", {"a": "1"}) + rest)
    assert calls(fold(guided.events)) == [("f", {"a": "1", "b": "2"})]
