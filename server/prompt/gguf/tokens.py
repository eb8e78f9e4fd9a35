"""Sorts a GGUF's tokens as a tokenizer.json does: into a BPE's vocabulary, and added tokens."""

import re
from dataclasses import dataclass
from functools import cached_property

from gguf import TokenType

from server.prompt.gguf.metadata import TokenizerMetadata, unusable

# Older converters left some control tokens marked as ordinary ones.
_CONTROL_LIKE = re.compile(r"<\|\w+\|>")
_TAG_LIKE = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class Tokens:
    vocabulary: dict[str, int]
    added: dict[str, int]  # These are matched whole, before the BPE sees the text.
    controls: set[str]  # those of `added` that are never text

    @cached_property
    def markers(self) -> set[str]:
        """No merge may build one of these, or a user's text could become it."""
        return self.controls | set(filter(_TAG_LIKE.fullmatch, self.added))


def sort_tokens(metadata: TokenizerMetadata, texts: list[str]) -> Tokens:
    """`texts` are the file's tokens, as the source checkpoint spells them."""
    ids = {text: id_ for id_, text in enumerate(texts)}
    if len(ids) != len(texts) or "" in ids:
        raise unusable("a token is empty or occurs twice")
    types = _corrected_types(metadata)
    # The rows that pad the model's table are no tokens of the source's.
    count = _length_up_to_last(types, set(TokenType) - {TokenType.UNUSED})
    learned = _length_up_to_last(types, {TokenType.NORMAL, TokenType.BYTE})
    if learned < 2:
        raise unusable("it has no ordinary tokens")
    added = {
        text: id_
        for id_, text in enumerate(texts[:count])
        if types[id_] not in (TokenType.NORMAL, TokenType.BYTE)
    }
    controls = {text for text, id_ in added.items() if types[id_] != TokenType.USER_DEFINED}
    return Tokens({text: ids[text] for text in texts[:learned]}, added, controls)


def _corrected_types(metadata: TokenizerMetadata) -> list[int]:
    types = list(metadata.types)
    if unknown := set(types) - set(TokenType):
        raise unusable(f"a token has the unknown type {min(unknown)}")
    for id_, text in enumerate(metadata.tokens):
        if text == f"[PAD{id_}]":
            types[id_] = TokenType.UNUSED
        elif _CONTROL_LIKE.fullmatch(text):
            types[id_] = TokenType.CONTROL
    for id_ in metadata.named_ids().values():
        if _TAG_LIKE.fullmatch(metadata.tokens[id_]):
            types[id_] = TokenType.CONTROL
    return types


def _length_up_to_last(types: list[int], wanted: set[TokenType]) -> int:
    return next((id_ + 1 for id_ in reversed(range(len(types))) if types[id_] in wanted), 0)
