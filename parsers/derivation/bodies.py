"""Finds a call in a specimen, and works out how its name and arguments are written."""

import json
import re
from typing import Any, NamedTuple

from parsers.derivation.specimens import (
    IDS,
    KEYS,
    STRINGS,
    VALUES,
    Specimens,
    UnderivableError,
    after,
    before,
    between,
    common_prefix,
    leading_space,
    trailing_space,
)
from parsers.literals import LiteralReader
from parsers.scanner import MalformedError, Scanner, finish
from parsers.shapes import (
    JSON,
    PYTHON,
    Body,
    Elements,
    Envelope,
    Keywords,
    Literals,
    Named,
    Slot,
    Tags,
)

_COUNTER = re.compile(r'(?<=[:"])\d(?!\w)')


class Found(NamedTuple):
    """A call from its name, or its envelope's brace, to the end of its last value."""

    lead: str
    body: Body
    rest: str


def as_pattern(text: str) -> str:
    """Puts slots in the place of the ids and counters, which differ from call to call."""
    for call_id in IDS:
        text = text.replace(call_id, Slot.ID.value)
    return _COUNTER.sub(Slot.NUMBER.value, text)


def find_call(text: str, name: str, specimens: Specimens) -> Found:
    """`text` holds a call with STRINGS. Its name may be missing, if a header has given it."""
    first_key = text.find(KEYS[0])
    if first_key < 0 or VALUES[1] not in text:
        raise UnderivableError
    if found := _envelope(text, name, first_key):
        return found
    at = text.rfind(name, 0, first_key)
    lead, slot = (text[:at], Slot.NAME.value) if at >= 0 else ("", "")
    tail = text[at + len(name) :] if at >= 0 else text
    opening = before(tail, KEYS[0])
    binding, gap = between(tail, KEYS[0], VALUES[0]), between(tail, VALUES[0], KEYS[1])
    rest = after(tail, VALUES[1])
    if "{" in opening:
        head, brace, inside = opening.rpartition("{")
        literal = brace + inside + tail[len(opening) :]
        for notation in (JSON, PYTHON, Literals(fence=binding.removeprefix(":").strip())):
            if (read := _read(literal, notation)) and read[0] == STRINGS:
                return Found(lead, Named(slot + as_pattern(head), notation), read[1])
    if opening == "(" and binding.startswith("="):
        return Found(lead, Named(slot, Keywords()), after(rest, ")"))
    if f"/{KEYS[0]}>" in gap:
        opener = before(gap, f"/{KEYS[0]}>")
        items = re.findall(rf"{re.escape(opener)}(\w+)>{VALUES[1]}", specimens.typed_call)
        head = opening.removesuffix(opener).rstrip()
        body = Named(slot + as_pattern(head), Elements(opener, *items[:1]))
        return Found(lead, body, after(rest, f"/{KEYS[1]}>"))
    tags = _tags(binding, gap, rest, specimens)
    head = opening.removesuffix(before(tags.head, Slot.KEY.value).lstrip()).rstrip()
    return Found(lead, Named(slot + as_pattern(head), tags), after(rest, tags.closer))


def _read(text: str, notation: Literals) -> tuple[Any, str] | None:
    """The value with which a text begins, and the text after it."""
    scanner, parts = Scanner(text, ended=True), list[str]()
    scanner.start_tape()
    try:
        finish(LiteralReader(scanner, notation, str).value(parts.append))
    except MalformedError:
        return None
    return json.loads("".join(parts)), text[len(scanner.stop_tape()) :]


def _envelope(text: str, name: str, first_key: int) -> Found | None:
    braces = [at for at in range(first_key) if text[at] == "{"]
    for at in reversed(braces):
        for notation in (JSON, PYTHON):
            if not (read := _read(text[at:], notation)):
                continue
            value, rest = read
            names = [key for key in value if value[key] == name]
            holders = [key for key in value if value[key] in (STRINGS, json.dumps(STRINGS))]
            if holders == [name]:
                return Found(text[:at], Envelope((), literals=notation), rest)
            if names and holders:
                keys = tuple(dict.fromkeys([holders[0], *Envelope().argument_keys]))
                return Found(text[:at], Envelope((names[0],), keys, notation), rest)
    return None


def _tags(binding: str, gap: str, rest: str, specimens: Specimens) -> Tags:
    """`binding` lies between a key and its value, and `gap` between that and the next key."""
    closer = common_prefix(gap, rest).strip()
    opener = after(gap, closer) if closer else ""
    if not opener.strip():
        raise UnderivableError
    padding = trailing_space(binding) if trailing_space(binding) == leading_space(gap) else ""
    binding, flags = _typed(binding.removesuffix(padding), specimens.typed_call)
    quotes = (
        between(specimens.markup_call, KEYS[0], VALUES[0])[
            len(between(specimens.call, KEYS[0], VALUES[0])) :
        ],
        between(specimens.markup_call, f"{VALUES[0]}<", padding + closer),
    )
    head = f"{opener}{Slot.KEY.value}{binding}"
    return Tags(head, closer, padding, flags, quotes=quotes if all(quotes) else None)


def _typed(binding: str, typed_call: str) -> tuple[str, tuple[str, str] | None]:
    """Finds the word, if any, by which a tag says whether its value is a string."""
    words = re.split(r"(\w+)", binding)
    of_number, of_object = (re.split(r"(\w+)", after(typed_call, key)) for key in KEYS)
    for index in range(1, min(map(len, (words, of_number, of_object))), 2):
        if words[index] != of_number[index]:
            is_flag = of_number[index] == of_object[index]
            flags = (words[index], of_number[index]) if is_flag else None
            return "".join([*words[:index], Slot.TYPE.value, *words[index + 1 :]]), flags
    return binding, None
