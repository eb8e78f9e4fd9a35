"""Chooses a template's format, and checks it by reading the template's own calls back."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from parsers.derivation.formats import derive_format
from parsers.derivation.specimens import (
    ANSWER,
    MARKUP,
    NAMES,
    STRINGS,
    TAG,
    THOUGHT,
    Specimens,
    UnderivableError,
    after,
    before,
    common_prefix,
)
from parsers.derivation.thoughts import derive_thinking
from parsers.events import Call, CallEnd, Event, Turn, fold
from parsers.formats import FORMATS, HINTS
from parsers.markers import tags
from parsers.parser import Parser
from parsers.schemas import Schema, type_of
from parsers.shapes import Format, Thinking, strings
from parsers.transitions import Phase
from parsers.writer import write_calls

FALLBACK = "smollm2"


class Recognition(NamedTuple):
    format: Format
    doubt: str | None  # why the model's calls may not be read


def recognise(
    specimens: Specimens, source: str, added: Collection[str], chosen: Format | None = None
) -> Recognition:
    """`added` holds the tokenizer's added tokens, and `chosen` is the operator's format, if any."""
    try:
        derived = derive_format(specimens)
    except UnderivableError:
        derived = None
    writes_calls = NAMES[0] in specimens.call

    def completed(format: Format) -> Format:
        format = _with_own_frame_first(format, specimens)
        format = _with_aside(_with_thinking(format, specimens, source, added), specimens)
        ids = format.ids if specimens.takes_long_ids else "{nine}"
        return replace(format, ids=ids, other_speakers=_other_speakers(format, specimens))

    if writes_calls:
        # A named format knows what no template shows, such as the slips that its models make.
        candidates = [chosen] if chosen else [*_by_likeness(specimens), derived]
        for format in map(completed, filter(None, candidates)):
            if reads_back(format, specimens):
                return Recognition(format, None)
        doubt = "The chat template's own tool call does not parse back"
        return Recognition(completed(chosen or derived or FORMATS[FALLBACK]), doubt)
    if found := chosen or _named_in(source, added, derived) or derived:
        return Recognition(completed(found), None)
    shows_tools = NAMES[0] in specimens.instructions + specimens.prompt
    unknown = "The chat template lists tools, but does not show how a call is written"
    return Recognition(completed(FORMATS[FALLBACK]), unknown if shows_tools else None)


def describe_doubt(doubt: str, format: Format) -> str:
    return (
        f"{doubt}, so the model's calls may come back as text. They are read as `{format.name}`. "
        "To choose another format, pass --format."
    )


def reads_back(format: Format, specimens: Specimens) -> bool:
    """Whether the parser gets the template's calls, with nothing left over before or between."""
    closers = [frame.closer for frame in format.frames]
    if format.frames[0].closer and not any(
        c in specimens.call + specimens.two_calls for c in closers
    ):
        return False
    if (opener := format.frames[0].opener) and opener in specimens.answer + specimens.prompt:
        return False
    turns = (
        (NAMES[:1], specimens.call),
        (NAMES[:1], specimens.thought_and_call),
        (NAMES, specimens.two_calls),
    )
    for names, text in turns:
        if names[-1] in text and read_calls(format, specimens, text, STRINGS) != [*names]:
            return False
    if NAMES[0] in specimens.markup_call and not read_calls(
        format, specimens, specimens.markup_call, MARKUP
    ):
        return False
    if format.messages and THOUGHT in specimens.thought_and_answer:
        text = before(specimens.thought_and_answer, ANSWER) + ANSWER
        turn = fold(parse_turn(format, specimens, text, {}))
        return (turn.reasoning, turn.content) == (THOUGHT, ANSWER)
    return True


def read_calls(
    format: Format, specimens: Specimens, text: str, arguments: dict[str, Any]
) -> list[str]:
    """The names of the calls in a specimen that are read with these arguments, and cleanly."""
    schema = {"properties": {key: {"type": type_of(value)} for key, value in arguments.items()}}
    events = parse_turn(format, specimens, text, dict.fromkeys(NAMES, schema))
    ends = [index for index, event in enumerate(events) if isinstance(event, CallEnd)]
    turn = fold(events[: ends[-1] + 1]) if ends else Turn()
    if turn.content.strip() or turn.rejected:
        return []
    wanted = json.dumps(arguments, sort_keys=True)
    read = ((call.name, json.loads(call.arguments)) for call in turn.calls)
    return [name for name, own in read if json.dumps(own, sort_keys=True) == wanted]


def parse_turn(
    format: Format, specimens: Specimens, text: str, tools: dict[str, Schema]
) -> list[Event]:
    """Parses a specimen from where the model would begin to write."""
    if format.messages:
        text = after(text, format.messages.own_start)
    else:
        header = common_prefix(before(specimens.answer, ANSWER), text)
        # The header is shared only as far as any thought, which the parser must see whole.
        opener = format.thinking.opener if format.thinking else ""
        text = text.removeprefix(before(header, opener) if opener else header)
    parser = Parser(format, tools, Phase.HEADER if format.messages else Phase.CONTENT)
    return parser.feed(text) + parser.finish()


def _by_likeness(specimens: Specimens) -> list[Format]:
    """Several named formats may read a call. The one that would write it the same way wins."""
    text = specimens.two_calls or specimens.call
    calls = [Call(name, json.dumps(STRINGS)) for name in NAMES if name in text]

    def likeness(format: Format) -> float:
        written = write_calls(format, calls)
        blocks = SequenceMatcher(None, written, text, autojunk=False).get_matching_blocks()
        return sum(block.size**2 for block in blocks) / len(written) ** 2

    return sorted(FORMATS.values(), key=likeness, reverse=True)


def _named_in(source: str, added: Collection[str], derived: Format | None) -> Format | None:
    """For a template that writes no call: the format whose markers it mentions."""
    for hint, name in HINTS.items():
        if hint in source or hint in added:
            return FORMATS[name]

    def mentioned(format: Format) -> tuple[bool, int]:
        found = [tag in source for tag in tags(format.frames[0])]
        return bool(derived and derived.frames == format.frames), 2 * sum(found) - len(found)

    named = [f for f in FORMATS.values() if f.frames[0].opener and f.frames[0].opener in source]
    return max(named, key=mentioned, default=None)


def _with_own_frame_first(format: Format, specimens: Specimens) -> Format:
    """A named format may cover several generations, and each frame makes the grammar larger."""
    own = next((f for f in format.frames if f.opener and f.opener in specimens.call), None)
    if not own:
        return format
    alike = (frame for frame in format.frames if frame != own and frame.bodies == own.bodies)
    return replace(format, frames=(own, *alike))


def _with_thinking(
    format: Format, specimens: Specimens, source: str, added: Collection[str]
) -> Format:
    """A model thinks if its template or vocabulary has the markers. To any other they are text."""
    if format.messages:
        return format
    own, derived = format.thinking or Thinking(), derive_thinking(specimens)
    if derived and derived.closer == own.closer:
        return replace(format, thinking=replace(own, layout=derived.layout))
    if derived:
        ended_by_call = derived.ended_by_call or own.ended_by_call
        return replace(format, thinking=replace(derived, ended_by_call=ended_by_call))
    for thinking in (own, Thinking()):
        if any(tag in source or tag in added for tag in tags((thinking.opener, thinking.closer))):
            return replace(format, thinking=thinking)
    return replace(format, thinking=None)


def _with_aside(format: Format, specimens: Specimens) -> Format:
    """Some templates give the words before a call a header of their own."""
    messages, turn = format.messages, specimens.answer_and_call
    if not messages or not messages.routing or messages.routing.aside or ANSWER not in turn:
        return format
    header = before(turn, ANSWER).rpartition(messages.own_start)[2]
    if messages.routing.thought in header or specimens.answer.count(header + ANSWER):
        return format
    routing = replace(messages.routing, aside=header)
    return replace(format, messages=replace(messages, routing=routing))


def _other_speakers(format: Format, specimens: Specimens) -> tuple[str, ...]:
    """Where one marker opens every speaker's header, the word after it says whose turn it is."""
    own = "\0".join(strings(replace(format, other_speakers=())))
    starts = {tag for tag in re.findall(rf"({TAG})\w", specimens.prompt) if tag in own}
    found = re.findall(rf"({TAG})(\w+)", specimens.handovers)
    headers = [tag + word for tag, word in found if tag in starts]
    if format.messages and starts:
        headers += [format.messages.starts[0] + role for role in ("system", "developer")]
    return tuple(header for header in dict.fromkeys(headers) if header not in own)
