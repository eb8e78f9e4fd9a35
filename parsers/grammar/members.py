"""The order of an object's members, whatever each one looks like."""

from collections.abc import Sequence
from typing import NamedTuple

from parsers.grammar.lark import NOTHING, Lark

BITS = 64  # of a parametric rule's argument


class Member(NamedTuple):
    """A member is its `rule`, followed by `more` if another comes and by `end` if none does."""

    rule: str
    more: str = ""
    end: str = ""
    required: bool = False
    unbarred: bool = False  # the model cannot be kept from writing `more` or `end` out of turn


class Punctuation(NamedTuple):
    """What corrects an unbarred member that has ended the wrong way."""

    reopen: str = ""  # after its `end`, while a required member is missing
    close: str = ""  # after its `more`, when no member is left


class Members(NamedTuple):
    some: str | None  # one or more of them, if the object can have any
    may_be_empty: bool

    def rule(self, trailing: str = "") -> str:
        if self.some is None:
            return NOTHING
        return f"({self.some} {trailing})?" if self.may_be_empty else f"{self.some} {trailing}"


def members(
    lark: Lark, known: Sequence[Member], other: Member | None, marks: Punctuation, ordered: bool
) -> Members:
    """Each known member at most once, the required ones all, and any number of `other`."""
    required = sum(member.required for member in known)
    if ordered or len(known) < 2 - bool(other) or required > BITS:
        return Members(_in_order(lark, known, other, marks), not required)
    return Members(_in_any_order(lark, known, other, marks), not required)


class Step(NamedTuple):
    """One place in a sequence: how it is written if more follows, and how if it is the last."""

    going_on: str
    ending: str | None  # None if the sequence cannot end here


def sequence(lark: Lark, steps: Sequence[Step]) -> str | None:
    """The steps in order, as far as any one that may end. It is built by halves, because
    llguidance recurses over a chain of rules and refuses groups that nest 30 deep.
    """
    if len(steps) < 2:
        return steps[0].ending if steps else None
    endings = [index for index, step in enumerate(steps) if step.ending is not None]
    if not endings:
        return None
    middle = endings[0] or len(steps) // 2
    first, second = (sequence(lark, half) for half in (steps[:middle], steps[middle:]))
    through = " ".join(step.going_on for step in steps[:middle])
    return lark.rule(*filter(None, [first, second and f"{through} {second}"]))


def _in_order(
    lark: Lark, known: Sequence[Member], other: Member | None, marks: Punctuation
) -> str | None:
    last_required = max((i for i, member in enumerate(known) if member.required), default=0)
    steps = []
    for index, member in enumerate(known):
        mores, ends = [member.more or NOTHING], [member.end or NOTHING]
        if member.unbarred and index < last_required:
            mores.append(f"{member.end} {marks.reopen}")
        if member.unbarred and index == len(known) - 1 and not other:
            ends.append(f"{member.more} {marks.close}")
        going_on = f"{member.rule} {lark.rule(*mores)}"
        ending = f"{member.rule} {lark.rule(*ends)}" if index >= last_required else None
        steps.append(Step(going_on if member.required else lark.rule(going_on, NOTHING), ending))
    if other:
        steps.append(Step("", f"({other.rule} {other.more})* {other.rule} {other.end}"))
    whole = sequence(lark, steps)
    return whole and lark.rule(whole)


def _in_any_order(
    lark: Lark, known: Sequence[Member], other: Member | None, marks: Punctuation
) -> str:
    """A bit records each of the first BITS members; those beyond may repeat."""
    known = sorted(known, key=lambda member: not member.required)
    required = sum(member.required for member in known)
    untracked = [*known[BITS:], *([other] if other else [])]
    complete, full = f"is_ones([0:{required}])", f"is_ones([0:{len(known)}])"
    pick = lark.reserve()
    afters: dict[tuple[str, str, bool], str] = {}

    def after(member: Member) -> str:
        if (key := (member.more, member.end, member.unbarred)) not in afters:
            end, more = member.end or NOTHING, f"{member.more} {pick}::_"
            ways = [
                f"{end} %if {complete}" if required else end,
                more if untracked else f"{more} %if not({full})",
            ]
            if member.unbarred and required:
                ways.append(f"{end} {marks.reopen} {pick}::_ %if not({complete})")
            if member.unbarred and not untracked:
                ways.append(f"{member.more} {marks.close} %if {full}")
            afters[key] = lark.reserve()
            lark.define(f"{afters[key]}::_", ways)
        return afters[key]

    picks = [
        f"{member.rule} {after(member)}::set_bit({bit}) %if bit_clear({bit})"
        for bit, member in enumerate(known[:BITS])
    ]
    lark.define(f"{pick}::_", picks + [f"{m.rule} {after(m)}::_" for m in untracked])
    return lark.rule(f"{pick}::0x0")
