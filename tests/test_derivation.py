"""Formats that are worked out from chat templates."""

import json
import re
import subprocess

import pytest

from parsers.derivation.recognition import parse_turn
from parsers.derivation.specimens import ANSWER, NAMES, RESULT, USER, between
from parsers.events import Call, CallEnd, fold
from parsers.schemas import Tool
from parsers.shapes import strings
from parsers.writer import write_calls
from tests.checkpoints import Scripted
from tests.reading import Guided, calls, typed
from tests.serving import OSLO, REINS, TOOLS, Server
from tests.templates import FILES, Loaded, loaded, source

ARGUMENTS = {"city": "Bad Ischl", "note": "12"}
SCHEMA = {"type": "object", "properties": {key: {"type": "string"} for key in ARGUMENTS}}
NAME = "get_weather"
_WORD_IN_MARKER = r"(?<=[<|｜/\[:])[A-Za-z][A-Za-z_▁]{2,}(?=[>|｜=\] :{])"


def own_turn(own):
    """A call that no probe has, as the template writes it. Empty if it writes none."""
    user, turn, result = own.probes.round(ARGUMENTS)
    history = json.loads(json.dumps([user, turn, result]).replace(NAMES[0], NAME))
    text = between(own.probes.render(history) or own.probes.render(history[:2]), USER, RESULT)
    return text if "Bad Ischl" in text else ""


def round_trips(own):
    events = parse_turn(own.format, own.specimens, own_turn(own), {NAME: SCHEMA})
    ends = [at for at, event in enumerate(events) if isinstance(event, CallEnd)]
    turn = fold(events[: ends[0] + 1] if ends else [])
    return typed(calls(turn)) == typed([(NAME, ARGUMENTS)]) and not turn.content.strip()


def renamed(name):
    """The template with every word in its format's markers spelled backwards."""
    format = loaded(name).format
    words = set(re.findall(_WORD_IN_MARKER, "\0".join(strings((format.frames, format.thinking)))))
    return re.sub(
        _WORD_IN_MARKER, lambda word: word[0][::-1] if word[0] in words else word[0], source(name)
    )


@pytest.mark.parametrize("rename", [False, True], ids=["published", "renamed"])
@pytest.mark.parametrize("name", FILES)
def test_a_templates_own_call_round_trips(name, rename):
    if not own_turn(own := loaded(name)):
        pytest.skip("it writes no call")
    if rename:
        own = Loaded(renamed(name))
        if own_turn(own) == own_turn(loaded(name)):
            pytest.skip("its calls have no marker")
    assert round_trips(own), own_turn(own)
    assert not own.doubt
    for as_tokens in (True, False):
        guided = Guided(own.format, [Tool(NAME, SCHEMA)], as_tokens=as_tokens)
        assert guided.accepts(write_calls(own.format, [Call(NAME, json.dumps(ARGUMENTS))]))
        assert typed(calls(fold(guided.events))) == typed([(NAME, ARGUMENTS)])


@pytest.mark.parametrize(
    "brackets", ["<|{}|>", "<<{}>>", "[{}]", "[[{}]]", "@@{}@@", "⟪{}⟫", "【{}】"]
)
@pytest.mark.parametrize("name", ["qwen3.jinja", "qwen3.5.jinja", "glm-4.7-flash.jinja"])
def test_markers_may_have_other_brackets(name, brackets):
    text = re.sub(
        "<(/?)(tool_call|think)>", lambda m: brackets.format(m[1] + m[2][::-1]), source(name)
    )
    own = Loaded(text)
    assert (round_trips(own), own.doubt) == (True, None)
    assert own.format.thinking.closer == brackets.format("/kniht")


def test_a_marker_that_begins_with_a_brace_is_no_envelope():
    assert round_trips(
        Loaded(
            source("tags.jinja")
            .replace("<acts>", "")
            .replace("</acts>", "")
            .replace("<act ", "{act ")
        )
    )


def test_a_syntax_that_cannot_be_derived_gets_a_warning_that_names_the_flag(tmp_path):
    template = source("envelopes.jinja").replace("arguments | tojson", "arguments | dictsort")
    with Server(Scripted(tmp_path, template=template)) as server:
        assert "does not parse back" in server.log
        assert "pass --format" in server.log
    result = parse_command(tmp_path / "chat_template.jinja", "Hello.")
    assert (json.loads(result.stdout)["content"], "pass --format" in result.stderr) == (
        "Hello.",
        True,
    )


def parse_command(template, text):
    command = [REINS, "parse", "--chat-template", str(template)]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True)


SCRIPT = '<muse>\nHm.\n</muse>\n<|use|>{"tool": "weather", "with": {"city": "Oslo"}}<|used|>'


def test_an_unknown_model_is_served_with_no_flags(tmp_path):
    markers = ["<|who|>", "<|over|>", "<muse>", "</muse>", "<|use|>", "<|used|>"]
    with Server(Scripted(tmp_path, markers, source("envelopes.jinja"))) as server:
        assert "format   derived\n" in server.log
        said = server.say(SCRIPT, tools=TOOLS, end="<|over|>")
        assert (said.reasoning, said.content, said.calls) == ("Hm.", "", [OSLO])
        assert server.say("Done.<|who|>user\nMore!").content == "Done."


def test_the_parse_command_derives_the_same_format():
    result = parse_command(FILES["envelopes.jinja"], SCRIPT)
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    assert json.loads(result.stdout) == {"reasoning": "Hm.", "content": "", "tool_calls": [call]}
    assert not result.stderr


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_answer_is_read_unchanged(name):
    own, text = (
        loaded(name),
        'Use xs[0], {a: (1)} or "b" >> c;\n```sh\nls\n```\nAnswer: <b>all</b>.',
    )
    turn = own.specimens.answer.partition(ANSWER)[0] + text
    assert fold(parse_turn(own.format, own.specimens, turn, {NAME: SCHEMA})).content.strip() == text


def test_a_name_may_end_in_a_mark_that_names_may_hold():
    text = (
        source("envelopes.jinja")
        .replace('{"tool": "', "")
        .replace('", "with": ', "|")
        .replace("}}}", "}}")
    )
    assert round_trips(Loaded(text))


def test_a_template_that_escapes_its_values_gets_the_warning():
    assert Loaded(source("tags.jinja").replace("value if", "value | e if")).doubt
