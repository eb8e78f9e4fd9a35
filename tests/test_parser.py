import json
import random
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsers.events import Call, CallArguments, CallEnd, CallStart, Content, Reasoning, fold
from parsers.formats import FORMATS
from parsers.markers import tags
from parsers.parser import Parser
from parsers.prose import Prose
from parsers.schemas import type_of
from parsers.writer import write_calls
from tests.reading import CASES, calls, events, read, typed, vocabulary


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case_whole_by_character_and_in_random_chunks(case):
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case["tools"]}
    rng = random.Random(case["id"])
    for size in (None, 1, *[lambda: rng.randint(1, 12)] * 3):
        turn = read(case["format"], case["text"], tools, size, case["thinking"])
        found = [{"name": name, "arguments": arguments} for name, arguments in calls(turn)]
        result = {
            "reasoning": turn.reasoning.strip(),
            "content": turn.content.strip(),
            "tool_calls": found,
        }
        assert typed(result) == typed(case["expect"])


def test_every_format_has_cases():
    assert len(CASES) == 301
    assert {case["format"] for case in CASES} == set(FORMATS)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=80)
@given(st.data())
def test_any_text_reads_the_same_however_it_is_cut(name, data):
    samples = [case["text"] for case in CASES if case["format"] == name]
    slices = st.builds(
        lambda text, a, b: text[a : a + b],
        st.sampled_from(samples),
        st.just(0) | st.integers(0, 200),
        st.integers(1, 300),
    )
    noise = st.sampled_from([*sorted(tags(FORMATS[name])), *"{}[]()\"'\\,:;<= \n"]) | st.text(
        max_size=3
    )
    text = "".join(data.draw(st.lists(slices | noise, max_size=8)))
    tools = data.draw(st.sampled_from([None, {}, {"tide_table": {}, "list_berths": {}}]))
    options, rng = (
        {"thinking": data.draw(st.booleans()), "cut": data.draw(st.booleans())},
        data.draw(st.randoms()),
    )
    whole = read(name, text, tools, **options)
    assert whole == read(name, text, tools, 1, **options)
    assert whole == read(name, text, tools, lambda: rng.randint(1, 9), **options)
    assert all(isinstance(arguments, dict) for _, arguments in calls(whole))


TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from("\"'\\\n <>{}&"), max_size=12)
KEYS = st.text("abcXY_", min_size=1, max_size=5)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("name", FORMATS)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=3))
def test_written_calls_read_back(name, arguments):
    wanted = [(f"tool.n-{index}", own) for index, own in enumerate(arguments)]
    tools = {
        tool: {"properties": {k: {"type": type_of(v)} for k, v in own.items()}}
        for tool, own in wanted
    }
    turn = read(
        name,
        write_calls(FORMATS[name], [Call(tool, json.dumps(own)) for tool, own in wanted]),
        tools,
        7,
    )
    assert typed(calls(turn)) == typed(wanted)
    assert not turn.content.strip()


@pytest.mark.parametrize("name", FORMATS)
def test_name_and_arguments_stream_as_they_are_written(name):
    text = write_calls(FORMATS[name], [Call("write", json.dumps({"body": "x" * 50 + "END"}))])
    parser = Parser(
        FORMATS[name], {"write": {"properties": {"body": {"type": ["string", "null"]}}}}
    )
    start, arguments = parser.feed(text[: text.index("END")])
    assert start == CallStart(0, "write")
    assert arguments.text.endswith('"body": "' + "x" * 50)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_off_is_never_whole(name):
    text = write_calls(FORMATS[name], [Call("f", '{"a": "one", "b": "two"}')])
    tools = {"f": {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}}
    for end in range(text.index("one"), text.index("two") + 3):
        turn = read(name, text[:end], tools, cut=True)
        assert (turn.calls, turn.content) == ([], "")
        assert [rejected.reason for rejected in turn.rejected] == [
            "it was cut off by the token limit"
        ]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 007\n", " 007\n"),
        ({"type": "string"}, "", ""),
        ({"$ref": "#/$defs/word"}, "true", "true"),
        ({"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, '"12"', '"12"'),
        ({"oneOf": [{"type": "boolean"}, {"type": "integer"}]}, " True ", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, str(10**40 + 1), 10**40 + 1),
        ({"type": "integer"}, " many ", " many "),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "['a', None, (1,),]", ["a", None, [1]]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "</tool_call> &amp;", "</tool_call> &amp;"),
    ],
)
def test_raw_values_are_typed_by_their_schema(schema, text, value):
    tools = {"f": {"properties": {"k": schema}, "$defs": {"word": {"type": "string"}}}}
    frame = f"<tool_call>f<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert typed(calls(read("glm47", frame, tools, 1))) == typed([("f", {"k": value})])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>{"id": [1], "name": "f"}</tool_call>', {}),
        (
            "hermes",
            '<tool_call>{"arguments": {"name": "g", "arguments": 2}, "name": "f"}',
            {"name": "g", "arguments": 2},
        ),
        (
            "lfm2",
            '<|tool_call_start|>[f(a=\'\\x41\\d\\\'\', b=.5, c="""x"y""",\n)]',
            {"a": "A\\d'", "b": 0.5, "c": 'x"y'},
        ),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <|tool_call_begin|> functions.f:3 <|tool_call_argument_begin|> {}",
            {},
        ),
        (
            "kimi_k3",
            '<|open|>tools<|sep|><|open|>call tool="f"<|sep|><|open|>json type="object"<|sep|>{"a": 1}<|close|>json<|sep|><|close|>call<|sep|>',
            {"a": 1},
        ),
        ("deepseek_dsml", '<｜DSML｜ calls>\n<｜DSML｜ invoke name="f">\n\n</｜DSML｜ invoke>', {}),
        ("harmony", "<|channel|>analysis to=functions.f<|message|>{}<|call|>", {}),
    ],
)
def test_other_ways_to_write_a_call(name, text, arguments):
    turn = read(name, text, {"f": {}}, 1)
    assert (calls(turn), turn.content, turn.rejected) == ([("f", arguments)], "", [])


def test_a_frame_that_goes_bad_keeps_its_index_and_leaks_nothing():
    bad = '<|content_invoke_tool_json|>{"name":"f","args":{"a":oops,"b":"<|end_message|> hidden"}}<|end_message|>'
    unbalanced = '<|content_invoke_tool_json|>{"name":"f","args":{"a":1<|end_message|>'
    good = '<|content_invoke_tool_json|>{"name":"f","args":{}}<|end_message|>'
    found = events("inkling", bad + unbalanced + good, {"f": {}}, 1)
    assert [event.index for event in found if isinstance(event, CallStart)] == [0, 1, 2]
    assert [event.index for event in found if isinstance(event, CallEnd)] == [2]
    assert fold(found).content == ""
    assert [rejected.text for rejected in fold(found).rejected] == [bad, unbalanced]


def test_an_undeclared_call_is_reported_and_its_neighbours_stand():
    turn = read(
        "smollm2",
        '<tool_call>[{"name": "g", "arguments": {}}, {"name": "f", "arguments": {}}]',
        {"f": {}},
    )
    assert calls(turn) == [("f", {})]
    assert "'g'" in turn.rejected[0].reason


def test_the_name_goes_out_first_even_if_it_is_written_last():
    found = events("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>')
    assert found == [CallStart(0, "f"), CallArguments(0, '{"a": 1}'), CallEnd(0)]


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "count"),
    [
        ("hermes", 'a < b <<tool_call>{"name": "f"}</tool_call> <tool', "", "a < b < <tool", 1),
        (
            "hermes",
            '<think>a<tool_call>{"name": "f"}</think>b',
            'a<tool_call>{"name": "f"}',
            "b",
            0,
        ),
        ("json", '{{"name": "f", "arguments": {}}', "", "{", 1),
        ("json", '{"name": "f", "about": "a tool"}', "", '{"name": "f", "about": "a tool"}', 0),
        ("json", '{"name": "f", "arguments": {"a": }', "", '{"name": "f", "arguments": {"a": }', 0),
        ("inkling", "No header at all <", "", "No header at all <", 0),
        (
            "inkling",
            "<|content_thinking|>a<|audio_end|>b<|content_text|>c<|message_user|>d<|content_thinking|>e",
            "abe",
            "cd",
            0,
        ),
        ("harmony", "Unframed.", "", "Unframed.", 0),
        ("harmony", '<|channel|>analysis to=browser.open<|message|>{"id": 1}', "", "", 0),
        ("atem", " to=user<|message|><atem:function_calls>", "", "<atem:function_calls>", 0),
    ],
)
def test_what_is_text(name, text, reasoning, content, count):
    turn = read(name, text, {"f": {}}, 1)
    assert (turn.reasoning, turn.content, len(turn.calls)) == (reasoning, content, count)


def test_where_a_marker_is_a_token_its_characters_are_not():
    words, text = (
        vocabulary("hermes"),
        '<tool_call>{"name": "f", "arguments": {"a": "</think>"}}</tool_call>',
    )
    results = []
    for written in (text, words.markers.seal(text)):
        parser = Parser(words.format, {"f": {}}, tokens=words.markers)
        results.append(fold(parser.feed(written) + parser.finish()))
    assert (results[0].content, results[0].calls) == (text, [])
    assert (results[1].content, calls(results[1])) == ("", [("f", {"a": "</think>"})])


def test_any_depth_is_read_without_recursion():
    arguments = '{"a": ' + "[" * 50_000 + "]" * 50_000 + "}"
    assert read("hermes", f'<tool_call>{{"name": "f", "arguments": {arguments}}}').calls == [
        Call("f", arguments)
    ]


def tidy(pieces, stops=(), may_call=True):
    prose = Prose(FORMATS["hermes"], stops, may_call)
    shown = [event for piece in pieces for event in prose.tidy([piece])] + prose.tidy([], last=True)
    return shown, prose.stop


@given(
    st.text("ab \n", max_size=14),
    st.lists(st.text("ab\n", min_size=1, max_size=3), max_size=1),
    st.booleans(),
)
def test_content_is_exact_up_to_a_stop_string(text, stops, may_call):
    shown, stop = tidy(map(Content, text), stops, may_call)
    assert fold(shown).content == (text.partition(stops[0])[0] if stops else text)
    assert (stop is not None) == any(each in text for each in stops)


def test_layout_around_thoughts_and_calls_is_not_text():
    call = [CallStart(0, "f"), CallArguments(0, '{"a": "STOP"}'), CallEnd(0)]
    pieces = [
        Content("\n"),
        Reasoning("\nSTOP\n"),
        Reasoning("b\n"),
        Content("\n\n  Yes ST"),
        *call,
        Content("\n"),
    ]
    shown, stop = tidy(pieces, ["STOP"])
    assert (fold(shown).reasoning, fold(shown).content, stop) == ("STOP\nb", "  Yes ST", None)
    assert [kind for kind, _ in groupby(map(type, shown))] == [Reasoning, Content, *map(type, call)]
