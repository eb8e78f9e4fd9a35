"""Puts a whole format together from a template's specimens."""

import re
from dataclasses import replace

from parsers.derivation.bodies import as_pattern
from parsers.derivation.frames import derive_frame
from parsers.derivation.specimens import (
    ANSWER,
    NAMES,
    TAG,
    THOUGHT,
    Specimens,
    UnderivableError,
    after,
    before,
    between,
    common_prefix,
    is_marker,
    markers_in,
    trailing_space,
    units,
)
from parsers.derivation.thoughts import derive_thinking
from parsers.shapes import (
    Envelope,
    Format,
    Frame,
    Messages,
    Named,
    Routing,
    Slot,
    Thinking,
    Wrapping,
    first_literal,
)

DERIVED = "derived"
_NAME = Slot.NAME.value
# What lies between a thought and an answer where each is a message: an end, a start and a role.
_NEXT_MESSAGE = re.compile(rf"({TAG})({TAG})(\w*)(.*)", re.DOTALL)
_SPECIMEN_IN_PROSE = re.compile(
    rf'({TAG})(\s*)(\[?)\{{"name":[^\n]*"(arguments|parameters)":[^\n]*\}}\]?\s*({TAG})'
)


def derive_format(specimens: Specimens) -> Format:
    """Raises UnderivableError. The result is a guess, until its parser has read the specimens."""
    if NAMES[0] not in specimens.call:
        return _from_instructions(specimens)
    lead = before(specimens.thought_and_answer, THOUGHT)
    found = _NEXT_MESSAGE.match(between(specimens.thought_and_answer, THOUGHT, ANSWER))
    if found and THOUGHT in specimens.thought_and_answer and found[2] + found[3] in lead:
        return _in_messages(specimens, *found.groups())
    return _in_one_message(specimens)


def _calls(specimens: Specimens) -> str:
    return specimens.two_calls if NAMES[1] in specimens.two_calls else specimens.call


def _in_one_message(specimens: Specimens) -> Format:
    thinking, calls = derive_thinking(specimens), _calls(specimens)
    answer_lead, answer_rest = before(specimens.answer, ANSWER), after(specimens.answer, ANSWER)
    header = common_prefix(answer_lead, calls)

    def own(turn: str) -> str:
        """What the model itself writes after any thought."""
        if thinking and thinking.closer in before(turn, NAMES[0]):
            return after(turn, thinking.closer).lstrip()
        return turn.removeprefix(header).lstrip()

    heading, text = own(answer_lead), own(calls)
    text = text.removeprefix(heading) if markers_in(heading) else text
    # An answer's wrapper is closed before the calls, even if it is empty.
    closers = _closing_markers(answer_rest)
    is_closed = bool(closers) and text.startswith(closers[0])
    closers = closers if is_closed or markers_in(heading) else []
    before_call = [heading, closers[0]] if is_closed else []
    text = text.removeprefix(closers[0]) if is_closed else text
    frame = derive_frame(text, specimens, {*markers_in(header), *markers_in(answer_rest)})
    body = frame.bodies[0]
    frames: tuple[Frame, ...] = (frame,)
    dropped = [heading.strip(), *closers]
    marker = first_literal(body.head) if isinstance(body, Named) and not frame.opener else ""
    if isinstance(body, Named) and marker and specimens.prompt.endswith(marker):
        # The prompt has written the first marker, which goes before an answer's heading too.
        first = replace(body, head=body.head.removeprefix(marker))
        frames = frame, Frame("", (first,), only_first=True)
        dropped = [marker + heading]
    else:
        heading = _optional(heading.strip())
    wrapping = Wrapping(
        before_answer=heading, before_call=_optional(*before_call), after=_optional(*closers)
    )
    dropped += _around(frame, text)
    return Format(
        DERIVED, frames, thinking, None, wrapping, tuple(filter(None, dropped)), ids=_ids(frame)
    )


def _closing_markers(text: str) -> list[str]:
    """The text's first marker, and those straight after it that begin with the same tag."""
    first, *others = units(text.lstrip()) or [""]
    if not (tag := re.match(TAG, first)):
        return []
    count = next((i for i, unit in enumerate(others) if not unit.startswith(tag[0])), len(others))
    return [first, *others[:count]]


def _around(frame: Frame, text: str) -> list[str]:
    """The markers of a section whose calls are each a frame of their own."""
    if (
        not frame.opener
        or not frame.closer
        or not (outer := markers_in(before(text, frame.opener)))
    ):
        return []
    return outer + markers_in(text.rpartition(frame.closer)[2])[: len(outer)]


def _optional(*markers: str) -> str:
    return "".join(f"⟦{marker}⟧" for marker in markers if marker)


def _ids(frame: Frame) -> str:
    """Where a call is named by its id, as in functions.NAME:0, ids must have that shape."""
    body = frame.bodies[0]
    found = isinstance(body, Named) and re.search(r"[\w.]*\{name\}:\{number\}", body.head)
    return found[0].replace("{number}", "{count}") if found else Format.ids


def _in_messages(specimens: Specimens, end: str, start: str, role: str, heading: str) -> Format:
    header = start + role
    opener = before(specimens.thought_and_answer, THOUGHT).rpartition(header)[2]
    text = after(_calls(specimens), header)
    while header in before(text, NAMES[0]):  # Some templates write an empty answer first.
        text = after(text, header)
    if NAMES[1] in text and header in before(text, NAMES[1]):  # Each call is a message.
        text = before(text, header)
    last_end = "".join(markers_in(after(specimens.answer, ANSWER))[:1])
    ends = tuple(dict.fromkeys([end, *re.findall(TAG, last_end)[:1]]))
    header_end = re.findall(TAG, heading)[-1:]
    routing = None
    if header_end and opener.endswith(header_end[0]):
        routing = _routing(opener, heading, as_pattern(before(text, header_end[0])), header_end[0])
        frame = derive_frame(after(text, routing.end), specimens, ends)
        frame = frame if frame.opener else replace(frame, separator=None)
        thinking = Thinking(opener, end)
        wrapping = Wrapping(before_answer=heading, after=_optional(end))
    else:
        frame = derive_frame(text.removeprefix(NAMES[0]), specimens, ())
        thinking = Thinking(opener, end, True, (heading,))
        again = _optional(header)
        named = f"⟦{header}{_NAME}⟧" if text.startswith(NAMES[0]) else ""
        wrapping = Wrapping(again, again + heading, named + again, _optional(end))
    messages = Messages((start,), ends, end + header, routing)
    return Format(DERIVED, (frame,), thinking, messages, wrapping)


def _routing(opener: str, heading: str, call_header: str, end: str) -> Routing:
    """Reads the words by which a header tells a thought, an answer and a call apart."""
    of_thought, of_answer = (re.findall(r"\w+", re.sub(TAG, " ", h)) for h in (opener, heading))
    thought = next((word for word in of_thought if word not in of_answer), None)
    recipient = re.search(rf"(\w+=)([\w.]*){NAMES[0]}", call_header)
    if not thought or not recipient:
        raise UnderivableError
    user = re.search(rf"{recipient[1]}(\w+)", heading)
    headers = (call_header.replace(NAMES[0], _NAME) + end,)
    return Routing(
        end, thought, user[1] if user else "user", recipient[2], headers, addressing=recipient[1]
    )


def _from_instructions(specimens: Specimens) -> Format:
    """A template that writes no past call may still show the model how to write one."""
    found = _SPECIMEN_IN_PROSE.search(specimens.instructions)
    if not found or not is_marker(found[1]):
        raise UnderivableError
    body = Envelope(argument_keys=tuple(dict.fromkeys([found[4], *Envelope().argument_keys])))
    frame = Frame(found[1], (body,), found[5], bool(found[3]), padding=trailing_space(found[2]))
    return Format(DERIVED, (frame,), derive_thinking(specimens))
