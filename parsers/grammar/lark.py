"""Collects the rules of one Lark grammar.

llguidance's lexer is greedy and never backs up: once one lexeme has read past the end of another,
the shorter is lost. So text that can only come together is joined into one lexeme.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from json.encoder import encode_basestring

from parsers.markers import SEAL
from parsers.schemas.limits import WorkBudget
from parsers.shapes import Piece, Slot, pieces


class Text(str):
    """An expression that matches text alone. A plain str is one that may name rules and tokens."""


BLANK = Text("BLANK")
ANYTHING = Text("/(?s:.*)/")
NOTHING = '""'
_SLOTS = {
    Slot.LINE: BLANK,
    Slot.GAP: BLANK,
    Slot.NUMBER: Text("/[0-9]{1,9}/"),
    Slot.ID: Text("/[A-Za-z0-9_-]{1,40}/"),
}


def quote(text: str) -> Text:
    return Text(encode_basestring(text).replace("\x7f", "\\u007f"))


def either(options: Iterable[str]) -> Text:
    return Text(f"({' | '.join(dict.fromkeys(options))})")


def without(text: str) -> Text:
    """Any text that does not contain this."""
    return Text(f"({ANYTHING} & ~({ANYTHING} {quote(text)} {ANYTHING}))")


class Lark:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self.token_ids = token_ids  # by seal
        self._lines = [r"BLANK: /[ \t\r\n]{0,40}/"]
        self._names: dict[str, str] = {}
        # For each schema without references, its rule and the keywords that it relaxed.
        self.values: dict[object, tuple[str | None, set[str]]] = {}
        self.budget = WorkBudget()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If this raises, its rules are removed, since they may name rules never defined."""
        lines, names, values = len(self._lines), len(self._names), len(self.values)
        try:
            yield
        except Exception:
            del self._lines[lines:]
            while len(self._names) > names:
                self._names.popitem()
            while len(self.values) > values:
                self.values.popitem()
            raise

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """A name for a rule that refers to itself, to be given to `define`."""
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, name: str, alternatives: Iterable[str]) -> str:
        self._lines.append(f"{name}: {' | '.join(dict.fromkeys(alternatives))}")
        return name

    def rule(self, *alternatives: str) -> str:
        body = " | ".join(dict.fromkeys(alternatives))
        return body if body.isalnum() else self._named("r{}", body)  # a name needs no second name

    def lexeme(self, *texts: str) -> str:
        return self._named("T{}", " ".join(texts))

    def join(self, *parts: str, lazy: bool = False) -> str:
        """The parts in order. With `lazy`, text at the end stops at its first match."""
        groups = [(text, list(run)) for text, run in groupby(parts, lambda p: isinstance(p, Text))]
        joined = [self.lexeme(*run) if text else " ".join(run) for text, run in groups]
        if lazy and len(groups) == 1 and groups[0][0]:
            return self._named("r{}[lazy]", joined[0])
        return " ".join(joined) or NOTHING

    def literal(self, sealed: str) -> list[str]:
        parts = filter(None, SEAL.split(sealed))
        return [f"<[{self.token_ids[p]}]>" if p in self.token_ids else quote(p) for p in parts]

    def pattern(self, pattern: str, values: Mapping[Slot, Text] | None = None) -> list[str]:
        return self._pieces(pieces(pattern), _SLOTS | dict(values or {}))

    def _pieces(self, parts: tuple[Piece, ...], values: Mapping[Slot, Text]) -> list[str]:
        result: list[str] = []
        for part in parts:
            if isinstance(part, Slot):
                result.append(values[part])
            elif isinstance(part, str):
                result += self.literal(part)
            else:
                inner = self._pieces(part, values)
                is_text = all(isinstance(item, Text) for item in inner)
                result.append(
                    Text(f"({' '.join(inner)})?") if is_text else f"({self.join(*inner)})?"
                )
        return result

    def _named(self, head: str, body: str) -> str:
        self.budget.spend(len(body) // 500)
        if (key := head + body) not in self._names:
            declared = head.format(len(self._lines) + 1)
            self._lines.append(f"{declared}: {body}")
            self._names[key] = declared.removesuffix("[lazy]")
        return self._names[key]
