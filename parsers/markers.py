"""Tells marker tokens from the same characters written as ordinary text.

A marker token stands in the parser's input as one lone surrogate, its *seal*. Decoded text can
never hold one, so only the token itself matches a sealed format's marker.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from parsers.shapes import Format, strings

SEALS = "\ud800-\udfff"  # as a range in a character class
SEAL = re.compile(f"([{SEALS}])")
_TAG = re.compile(r"<[^<>\s{}]+>|\[/?[A-Z_]+\]")
# Other markers, such as <function or ]<]minimax[>[, but no word and no piece of JSON or Markdown.
_MARKER_LIKE = re.compile(r"""(?s)(?=.*[A-Za-z])[^\w\s"'`{].{4,}""")
_INNER_TAG = re.compile("｜[A-Z]+｜")

Shape = TypeVar("Shape")


def tags(shape: Any) -> set[str]:
    """The parts of a format that a vocabulary may hold as single tokens."""
    return {tag for text in strings(shape) for tag in _TAG.findall(text) + _INNER_TAG.findall(text)}


def marker_tokens(format: Format | None, added: Iterable[str]) -> set[str]:
    """Those of a tokenizer's added tokens that a format is written with."""
    own, text = tags(format), "\0".join(strings(format))
    return {t for t in added if t in own or (_MARKER_LIKE.fullmatch(t) and t in text)}


class MarkerTokens:
    def __init__(self, format: Format | None = None, added: Mapping[str, int] | None = None):
        """`added` is the tokenizer's added tokens. Without it, all markers match as text."""
        added = added or {}
        # A few vocabularies join a marker and the newlines after it into one token.
        added = {text.rstrip("\n"): id_ for text, id_ in added.items()} | dict(added)
        spellings = sorted(marker_tokens(format, added), key=lambda tag: (-len(tag), tag))
        self._seals = {tag: chr(0xD800 + index) for index, tag in enumerate(spellings)}
        self._spellings = {ord(seal): tag for tag, seal in self._seals.items()}
        self.ids = {seal: added[tag] for tag, seal in self._seals.items()}

    def seal(self, shape: Shape) -> Shape:
        """The same string, or format, with its marker tokens sealed."""
        sealed: Any = shape
        if isinstance(shape, str):
            for tag, seal in self._seals.items():
                sealed = sealed.replace(tag, seal)
        elif isinstance(shape, tuple):
            sealed = tuple(map(self.seal, shape))
        elif is_dataclass(shape):
            changes = {field.name: self.seal(getattr(shape, field.name)) for field in fields(shape)}
            sealed = replace(sealed, **changes)
        result: Shape = sealed
        return result

    def spell(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)
