"""The grammar of arguments that are tagged raw values.

A closing tag ends a string only where the frame goes on from it, as in `parsers/tags.py`. The
lexer cannot look ahead, so each value's rule takes in the start of whatever follows it.
"""

from collections.abc import Callable
from functools import partial

from parsers.grammar import scalars
from parsers.grammar.lark import ANYTHING, BLANK, NOTHING, Lark, Text, either, quote
from parsers.grammar.members import Member, Members, Punctuation
from parsers.grammar.values import ValueGrammar, excluding
from parsers.markers import SEAL
from parsers.patterns import after_first_literal
from parsers.schemas import Schema
from parsers.schemas.flatten import Plain, named_keys
from parsers.shapes import Body, Frame, Named, Slot, Tags, first_literal
from parsers.tags import end_followers, followers

_GAP = Text(r"/[ \t\r\n]*/")
_OTHER_KEY = r"/\w([\w. -]{0,62}\w)?/"


def takes_frame_closer(body: Body, frame: Frame) -> bool:
    """Whether the last value's rule takes in the frame's closer, which is text and comes next."""
    is_tagged = isinstance(body, Named) and isinstance(body.arguments, Tags) and not body.end
    return is_tagged and not SEAL.search(frame.closer)


class TagGrammar:
    def __init__(self, lark: Lark, values: ValueGrammar, body: Named, frame: Frame) -> None:
        assert isinstance(body.arguments, Tags)
        self._lark = lark
        self._values = values
        self._tags = body.arguments
        self._opener = first_literal(body.arguments.head)
        self._end = frame.closer if takes_frame_closer(body, frame) else first_literal(body.end)
        self._frame_closer = frame.closer
        self._text_followers = [quote(f) for f in followers(body, frame) if not SEAL.search(f)]
        self._end_followers = end_followers(body, frame)
        early_end = "" if self._end else self._after_blank(frame.closer)
        if self._end_followers:  # Text after the end is a value's, so the closer cannot be barred.
            early_end = f"({self._after_blank(frame.closer)})?"
        self._marks = Punctuation(
            reopen=f"{early_end} {self._after_blank(self._opener)}",
            close=self._after_blank(self._end),
        )

    def members(self, plain: Plain) -> Members | None:
        """None if no object can fit."""
        known = named_keys(plain)
        return self._values.members(plain, partial(self._member, known), self._marks)

    def ways(self, members: Members, unbarred: bool) -> dict[str, str]:
        """For each text that may follow the call's name, the rule for the rest of the arguments.

        They end after the first literal of the call's end. With `unbarred`, the model cannot be
        kept from writing the wrong text, so that is corrected.
        """
        ways = {}
        if members.some or unbarred:
            ways[self._opener] = members.some or self._marks.close
        if members.may_be_empty:
            ways[self._end] = NOTHING
        elif unbarred:
            ways[self._end] = f"{self._marks.reopen} {members.some}"
        return ways

    def _after_blank(self, sealed: str) -> str:
        return self._lark.join(BLANK, *self._lark.literal(sealed)) if sealed else NOTHING

    def _member(self, known: list[str], key: str | None, schema: Schema) -> Member | None:
        lark, tags = self._lark, self._tags
        name = self._key(key) if key else excluding(_OTHER_KEY, map(self._key, known))
        before, slot, after = after_first_literal(tags.head).partition(Slot.TYPE.value)
        padding = [Text(f"{quote(tags.padding)}?")] if tags.padding else []
        head = lark.pattern(before, {Slot.KEY: name})
        mores, ends, unbarred = [], [], False
        for plain in self._values.alternatives(schema):
            typed = lark.join(self._flag(plain), *lark.pattern(after), *padding) if slot else ""
            if plain["type"] == "string" and "enum" not in plain:
                more, end, is_open = self._string(plain)
                unbarred = unbarred or is_open
            elif value := self._closed_value(plain):
                more = f"{value} {self._after_blank(self._opener)}"
                end = f"{value} {self._marks.close}"
            else:
                continue
            mores.append(f"{typed} {more}")
            ends.append(f"{typed} {end}")
        if not mores:
            return None
        rule = lark.join(*head) if slot else lark.join(*head, *padding)
        return Member(rule, lark.rule(*mores), lark.rule(*ends), unbarred=unbarred)

    def _key(self, key: str) -> Text:
        escaped = key.replace("&", "&amp;").replace('"', "&quot;")
        return quote(escaped if self._tags.escaped_keys else key)

    def _flag(self, plain: Plain) -> Text:
        kind, flags = plain["type"], self._tags.flags
        names = [flags[kind != "string"]] if flags else [kind, kind.replace("integer", "number")]
        return either(map(quote, names))

    def _closed_value(self, plain: Plain) -> str | None:
        """A value whose end is plain to see, and its closing tag."""
        lark, closer = self._lark, self._lark.literal(self._tags.closer)
        if plain["type"] == "string":
            return lark.join(self._text(plain), *closer)
        literal = self._values.one_of([plain])
        return literal and f"{literal} {lark.join(BLANK, *closer)}"

    def _text(self, plain: Plain) -> Text:
        """A string's characters, with the quotes and the padding that may follow them."""
        tags, text = self._tags, scalars.raw_text(plain, self._values.relax)
        if text == ANYTHING:
            return ANYTHING
        if tags.quotes:
            opener, closer = map(quote, tags.quotes)
            text = f"({opener} {text} {closer} | ({text} & ~({opener} {ANYTHING})))"
        if tags.padding:
            padding = quote(tags.padding)
            text = f"({text} {padding} | ({text} & ~({ANYTHING} {padding})))"
        return Text(text)

    def _string(self, plain: Plain) -> tuple[str, str, bool]:
        """The rules for a string before another value and before the call's end, and whether the
        string can hold its own closing tag.
        """
        lark, closer, text = self._lark, self._tags.closer, self._text(plain)
        before: Callable[[str], str]
        if not SEAL.search(closer):
            before = partial(self._until_text, text)
            if text == ANYTHING and self._end_followers:
                before = self._past_quoted_ends
        elif SEAL.fullmatch(closer) and text == ANYTHING:
            before = self._until_token
        else:
            # Nobody quotes a tag that is part text and part control token.
            value = lark.join(text, *lark.literal(closer))
            more, end = self._after_blank(self._opener), self._marks.close
            return f"{value} {more}", f"{value} {end}", False
        ends = [before(self._end)]
        if self._end == self._frame_closer:  # The reply may end without it.
            ends.append(before(""))
        elif self._end and self._frame_closer:  # Models do skip the call's own end.
            ends.append(f"{before(self._frame_closer)} {self._marks.close}")
        return before(self._opener), lark.rule(*ends), True

    def _past_quoted_ends(self, follower: str) -> str:
        """Any string. It goes on past the call's end, unless the frame goes on from there."""
        first, later = (partial(self._until_text, ANYTHING, resumed=flag) for flag in (False, True))
        resumed = f"{first(self._end)} ({later(self._end)})* {later(follower)}"
        return self._lark.rule(first(follower), resumed)

    def _until_text(self, text: Text, follower: str, resumed: bool = False) -> str:
        lark, closer = self._lark, quote(self._tags.closer)
        parts = lark.literal(follower)
        fused = parts.pop(0) if parts and isinstance(parts[0], Text) else ""
        lexeme = f"{text} {closer} {_GAP} {fused}"
        if self._text_followers:
            ended = f"{ANYTHING} {closer} {_GAP} {either(self._text_followers)} /(?s:.+)/"
            lexeme = f"({lexeme}) & ~({ended})"
        if resumed:
            texts = (quote(other) for other in self._end_followers if not SEAL.search(other))
            lexeme = f"({lexeme}) & ~({_GAP} {either(texts)} {ANYTHING})"
        return f"{lark.lexeme(lexeme)} {lark.join(*parts)}"

    def _until_token(self, follower: str) -> str:
        lark = self._lark
        (closer,) = lark.literal(self._tags.closer)
        data: str = ANYTHING
        if self._text_followers:
            data = f"{ANYTHING} & ~({_GAP} {either(self._text_followers)} {ANYTHING})"
        value = lark.rule(f"{lark.lexeme(ANYTHING)} ({closer} {lark.lexeme(data)})* {closer}")
        return f"{value} {lark.join(_GAP, *lark.literal(follower))}"
