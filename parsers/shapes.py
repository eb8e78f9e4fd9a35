"""The terms in which a format is described. Parser, writer and grammar all work from these.

A pattern is literal text with these in it:

    {name} {key}     the tool's name; a parameter's key
    {type}           says whether a value is a string
    {number} {id}    a counter; a call's id. Both are read and thrown away
    newline, ·       any whitespace, or none; written as a newline, or as nothing
    ⟦...⟧            optional; written as nothing
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, TypeAlias


class Slot(Enum):
    NAME = "{name}"
    KEY = "{key}"
    TYPE = "{type}"
    NUMBER = "{number}"
    ID = "{id}"
    LINE = "\n"
    GAP = "·"


Piece: TypeAlias = "str | Slot | tuple[Piece, ...]"  # a tuple is an optional group
_SLOTS = {slot.value: slot for slot in Slot}
_PIECE = re.compile("(⟦.*?⟧|" + "|".join(map(re.escape, _SLOTS)) + ")", re.DOTALL)


@cache
def pieces(pattern: str) -> tuple[Piece, ...]:
    parts = filter(None, _PIECE.split(pattern))
    return tuple(pieces(p[1:-1]) if p[0] == "⟦" else _SLOTS.get(p, p) for p in parts)


@dataclass(frozen=True)
class Literals:
    """A notation for values: JSON, or JSON with other quotes and keywords."""

    python: bool = False  # also single quotes, Python's escapes, tuples, True, False and None
    fence: str = ""  # strings lie unescaped between two of these, and keys are bare


JSON = Literals()
PYTHON = Literals(python=True)


@dataclass(frozen=True)
class Keywords:
    """Arguments as in Python: (key=value, ...)."""


@dataclass(frozen=True)
class Tags:
    """Arguments as tagged raw values, typed by {type} if the head has it and else by the schema."""

    head: str
    closer: str
    padding: str = ""  # removed once from each end of a value
    flags: tuple[str, str] | None = None  # {type} for strings and the rest, if not the type's name
    escaped_keys: bool = False
    whole: tuple[str, str] | None = None  # around a JSON object that may stand in for the tags
    quotes: tuple[str, str] | None = None  # may stand around a string, as CDATA's do


@dataclass(frozen=True)
class Elements:
    """Arguments as nested elements that are named by their keys, and typed by the schema."""

    opener: str  # begins every tag, and is followed by a key or by / and a key, and then by >
    item: str = "item"  # the key of an array's items


Notation = Literals | Keywords | Tags | Elements


@dataclass(frozen=True)
class Named:
    """A call whose name comes before its arguments."""

    head: str
    arguments: Notation
    end: str = ""  # completes the call
    tail: str = ""  # follows it, but may be missing


@dataclass(frozen=True)
class Envelope:
    """A call as one object. With no name keys, the name is the object's only key."""

    name_keys: tuple[str, ...] = ("name",)
    argument_keys: tuple[str, ...] = ("arguments", "parameters")
    literals: Literals = JSON
    exact: bool = False  # allow no list of them, and no arguments that are missing or a string


Body = Named | Envelope


@dataclass(frozen=True)
class Frame:
    """An opener, calls, and a closer. With no opener, a frame is known only by what it holds."""

    opener: str
    bodies: tuple[Body, ...]  # the first is the usual one
    closer: str = ""
    listed: bool = False  # the calls are in brackets, with commas between
    separator: str | None = None  # a pattern between unlisted calls, if there may be several
    padding: str = ""  # written inside the opener and the closer
    only_first: bool = False  # counts only at the very start of a reply


@dataclass(frozen=True)
class Thinking:
    opener: str = "<think>"
    closer: str = "</think>"
    ended_by_call: bool = False
    ended_by: tuple[str, ...] = ()  # other markers after which content follows
    layout: tuple[str, str] = ("", "")  # the whitespace that a model writes around the closer


@dataclass(frozen=True)
class Routing:
    """A header that says in words what its message is."""

    end: str
    thought: str  # this word in a header makes the message reasoning...
    user: str  # ...and this recipient, like none, makes it content
    prefix: str  # before a tool's name as recipient
    call_headers: tuple[str, ...]
    aside: str = ""  # a header for content that is not the final answer
    addressing: str = "to="  # stands before a recipient


@dataclass(frozen=True)
class Messages:
    """A turn is a run of messages, each with a hidden header. Output starts inside the first."""

    starts: tuple[str, ...]
    ends: tuple[str, ...]
    between: str  # as the model writes it, from one message's payload to the next one's header
    routing: Routing | None = None  # without it, the marker that ends a header says what follows
    unsupported: str = ""  # opens a message that the OpenAI API has no place for

    @property
    def own_start(self) -> str:
        """What opens each of the model's messages, before the part of the header that varies."""
        return self.between.removeprefix(self.ends[0])


@dataclass(frozen=True)
class Wrapping:
    """Patterns that a model puts around the parts of its turn, and that mean nothing to us."""

    before_thought: str = ""
    before_answer: str = ""
    before_call: str = ""
    after: str = ""


@dataclass(frozen=True)
class Format:
    name: str
    frames: tuple[Frame, ...]
    thinking: Thinking | None = Thinking()
    messages: Messages | None = None
    wrapping: Wrapping = Wrapping()
    dropped: tuple[str, ...] = ()  # markers that are removed from text
    stops: tuple[str, ...] = ()  # tokens that end the turn, besides the checkpoint's own
    ids: str = "call_{long}"  # {long}, {nine}: random characters; {name}; {count}: calls so far
    other_speakers: tuple[str, ...] = ()  # headers of their turns that start with our own markers


PLAIN_TEXT = Format("text", (), None)


def thought_closer(format: Format) -> str:
    """What takes a model from a thought to where it may answer or call."""
    assert format.thinking
    routed = format.messages and format.messages.routing
    return format.messages.between if format.messages and routed else format.thinking.closer


def first_literal(pattern: str) -> str:
    """The text with which a pattern must begin, whitespace aside. Empty if that is not fixed."""
    first = next((p for p in pieces(pattern) if p not in (Slot.LINE, Slot.GAP)), None)
    return first.lstrip() if isinstance(first, str) else ""


def value_ends(format: Format) -> Iterator[str]:
    """The markers that end a string which has no quotes."""
    for body in (body for frame in format.frames for body in frame.bodies):
        notation = body.arguments if isinstance(body, Named) else body.literals
        match notation:
            case Tags(closer=end) | Literals(fence=end) | Elements(opener=end):
                yield end


def strings(shape: Any) -> Iterator[str]:
    if isinstance(shape, str):
        yield shape
    elif isinstance(shape, tuple):
        for item in shape:
            yield from strings(item)
    elif is_dataclass(shape):
        yield from strings(tuple(getattr(shape, field.name) for field in fields(shape)))
