"""Works out the frame around a template's calls, from what two calls have between them."""

from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile

from parsers.derivation.bodies import as_pattern, find_call
from parsers.derivation.specimens import (
    NAMES,
    Specimens,
    common_prefix,
    common_suffix,
    is_marker,
    markers_in,
    trailing_space,
    units,
)
from parsers.shapes import Body, Elements, Envelope, Frame, Named, Slot, Tags


def derive_frame(text: str, specimens: Specimens, turn_markers: Collection[str]) -> Frame:
    """`text` begins with a frame of one or two calls. `turn_markers` belong to no frame."""
    lead, body, rest = find_call(text, NAMES[0], specimens)
    gap = None
    if NAMES[1] in rest:
        gap, _, rest = find_call(rest, NAMES[1], specimens)
    lead = as_pattern(lead).lstrip()
    rest = "".join(takewhile(lambda unit: unit not in turn_markers, units(rest)))
    if lead.rstrip().endswith("[") and rest.lstrip().startswith("]"):
        return _listed(lead.rstrip()[:-1], body, rest.lstrip()[1:])
    if gap is None:
        opened = sum(is_marker(unit) or "<" in unit for unit in units(lead))
        return _one_call(lead, body, _up_to_marker(rest, opened), "")
    gap = as_pattern(gap)
    tail = common_prefix(gap, rest).rstrip()
    gap, rest = gap[len(tail) :], rest[len(tail) :]
    head = common_suffix(gap, lead).lstrip() if lead else gap.lstrip()
    separator, opening = gap.removesuffix(head), lead.removesuffix(head)
    if not opening.strip() or (isinstance(body, Envelope) and head):
        return _one_call(head, body, tail, separator)
    closer, padding = _up_to_marker(rest, 1).strip(), trailing_space(opening)
    bodies = (_wrapped(head, body, tail),)
    return Frame(opening.strip(), bodies, closer, separator=_flexible(separator), padding=padding)


def _listed(opening: str, body: Body, rest: str) -> Frame:
    opener = opening.strip()
    if opener and not markers_in(opener):
        # A plain word may stand in any answer, so the bracket is made part of the opener.
        return Frame(f"{opening}[", (body,), f"]{rest.strip()}", separator="·,·")
    closer = _up_to_marker(rest, 1).strip() if opener else ""
    return Frame(opener, (body,), closer, listed=True, padding=trailing_space(opening))


def _one_call(head: str, body: Body, tail: str, separator: str) -> Frame:
    """A frame of its own for each call. Its opener is the first marker, if that is a whole one."""
    first, *others = units(head) or [""]
    if isinstance(body, Envelope):
        if not head.strip():
            return Frame("", (body,), separator=_flexible(separator) if separator else None)
        return Frame(head.strip(), (body,), tail.strip(), padding=trailing_space(head))
    if not is_marker(first):
        return Frame("", (_wrapped(head, body, tail),), separator=_flexible(separator))
    closer = "".join(markers_in(tail)[-1:])
    inside, tail = "".join(others), tail.removesuffix(closer)
    padding = inside[: len(inside) - len(inside.lstrip())]
    body = _wrapped(inside.lstrip(), body, tail.removesuffix(padding))
    return Frame(first, (body,), closer, padding=padding)


def _wrapped(head: str, body: Body, tail: str) -> Body:
    if not isinstance(body, Named):
        return body
    body = replace(body, head=head + body.head)
    if isinstance(body.arguments, Tags | Elements) and tail.strip():
        return replace(body, end=tail)  # Nothing else says that the last value has come.
    return replace(body, tail=Slot.GAP.value + tail if tail else "")


def _flexible(separator: str) -> str:
    return separator if separator.strip() or separator == "\n" else Slot.GAP.value


def _up_to_marker(text: str, count: int) -> str:
    """As far as the end of the text's `count`th marker, or of its last if it has fewer."""
    kept, end = "", 0
    for unit in units(text):
        kept += unit
        if count and is_marker(unit):
            count, end = count - 1, len(kept)
    return kept[:end]
