"""The order of an object's members, whatever each one looks like."""

from collections.abc import Sequence
from typing import NamedTuple

from parsers.grammar.lark import NOTHING, Lark

BITS = 64  # of a parametric rule's argument


class Member(NamedTuple):
    rule: str
    required: bool


class Punctuation(NamedTuple):
    comma: str = ""
    trailing: bool = False  # a comma may follow the last member


def members(
    lark: Lark, known: Sequence[Member], other: str | None, marks: Punctuation, ordered: bool
) -> str:
    """Each known member at most once, the required ones all, and any number of `other`."""
    required = sum(member.required for member in known)
    if ordered or len(known) < 2 - bool(other) or required > BITS:
        some = _in_order(lark, known, other, marks)
    else:
        some = _in_any_order(lark, known, other, marks)
    if some is None:
        return NOTHING
    some = f"{some} {marks.comma}?" if marks.trailing else some
    return some if required else f"({some})?"


def _in_order(
    lark: Lark, known: Sequence[Member], other: str | None, marks: Punctuation
) -> str | None:
    """One or more members."""
    rest = other and lark.rule(f"{other} ({marks.comma} {other})*")
    may_end = True
    for rule, required in reversed(known):
        more = "" if rest is None else f"({marks.comma} {rest})" + "?" * may_end
        skipping = [] if required or rest is None else [rest]
        rest = lark.rule(f"{rule} {more}", *skipping)
        may_end = may_end and not required
    return rest


def _in_any_order(
    lark: Lark, known: Sequence[Member], other: str | None, marks: Punctuation
) -> str:
    """One or more members. A bit records each of the first BITS; those beyond may repeat."""
    known = sorted(known, key=lambda member: not member.required)
    required = sum(member.required for member in known)
    pick, after = lark.reserve(), lark.reserve()
    untracked = [member.rule for member in known[BITS:]] + ([other] if other else [])
    picks = [
        f"{member.rule} {after}::set_bit({bit}) %if bit_clear({bit})"
        for bit, member in enumerate(known[:BITS])
    ]
    lark.define(f"{pick}::_", picks + [f"{rule} {after}::_" for rule in untracked])
    done = f" %if is_ones([0:{required}])" if required else ""
    room = "" if untracked else f" %if not(is_ones([0:{len(known)}]))"
    lark.define(f"{after}::_", [NOTHING + done, f"{marks.comma} {pick}::_{room}"])
    return lark.rule(f"{pick}::0x0")
