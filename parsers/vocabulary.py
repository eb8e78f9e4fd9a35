"""A tokenizer's tokens as the parser and the grammar see them."""

import codecs
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer
from tokenizers.models import BPE

from parsers.markers import SEAL, MarkerTokens
from parsers.shapes import Format, value_ends


class Vocabulary:
    def __init__(
        self,
        source: str,
        size: int,
        ends: Collection[int],
        format: Format,
        turn_ends: Collection[int] = (),
    ) -> None:
        """`source` is a tokenizer.json, `size` the model's logits, and `ends` its EOS tokens.
        `turn_ends` open another speaker's turn, so they end a reply but not a plain completion.
        """
        tokenizer = Tokenizer.from_str(source)
        added = tokenizer.get_added_tokens_decoder()
        self.size = size
        self.ends = frozenset(token for token in (*ends, *turn_ends) if 0 <= token < size)
        self.completion_ends = self.ends & frozenset(ends)
        self.markers = MarkerTokens(format, {token.content: id_ for id_, token in added.items()})
        self.format = self.markers.seal(format)
        self.seals = {id_: seal for seal, id_ in self.markers.ids.items()}
        known = max([tokenizer.get_vocab_size(), *(id_ + 1 for id_ in added)])
        # Tokens that are never text, including the rows that pad the model's table.
        self.silent = {id_ for id_, token in added.items() if token.special} | {*range(known, size)}
        self.bytes = _pieces(tokenizer, source, known) + [b""] * (size - known)
        for id_, token in added.items():
            self.bytes[id_] = token.content.encode()
        # SentencePiece writes a space before a text's first word, and its decoder removes it.
        word = tokenizer.encode("a", add_special_tokens=False).ids
        padded = b"".join(self.bytes[id_] for id_ in word) == b" a"
        self._pads_first_word = padded and tokenizer.decode(word) == "a"
        self._plain = _without_added_tokens(tokenizer)
        # Each marker token that a string may hold, as the ordinary tokens that spell it.
        enders = "".join(value_ends(self.format))
        inert = (id_ for id_, seal in self.seals.items() if seal not in enders)
        self.spellings = {id_: self.encode(added[id_].content) for id_ in inert}

    def encode(self, sealed: str) -> list[int]:
        """Continues a text: nothing is put before it, and only seals become marker tokens."""
        ids: list[int] = []
        for part in filter(None, SEAL.split(sealed)):
            marker = self.markers.ids.get(part)
            ids += (
                self._plain.encode(part, add_special_tokens=False).ids
                if marker is None
                else [marker]
            )
        return ids

    def spell(self, token: int) -> str:
        """As the parser would read it, but for any part of a character."""
        return self.seals.get(token) or self.bytes[token].decode(errors="ignore")

    @cached_property
    def blanks(self) -> list[int]:
        return [token for token, piece in enumerate(self.bytes) if piece.isspace()]

    @cached_property
    def guidance(self) -> LLTokenizer:
        """From our own lists, because llguidance takes any added <tag> for a control token."""
        control = {*self.silent, *self.seals, *self.ends}
        tokens = [
            b"\xff<[%d]>" % i if i in control else piece for i, piece in enumerate(self.bytes)
        ]
        described = _Described(tokens, min(self.ends), self.encode)
        return LLTokenizer(TokenizerWrapper(described), eos_token=sorted(self.ends))

    def decoder(self, *, first_word: bool = True) -> "TokenDecoder":
        return TokenDecoder(self, first_word and self._pads_first_word)


@dataclass
class _Described:
    """What llguidance asks of a tokenizer."""

    tokens: list[bytes]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    def __call__(self, text: str) -> list[int]:
        return self.encode(text)


class TokenDecoder:
    """Tokens to the parser's input. A character that spans tokens comes out whole."""

    def __init__(self, vocabulary: Vocabulary, drop_space: bool) -> None:
        self._vocabulary = vocabulary
        self._drop_space = drop_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def decode(self, token: int) -> str:
        vocabulary = self._vocabulary
        if token in vocabulary.seals or token in vocabulary.silent:
            return self.flush() + vocabulary.seals.get(token, "")
        piece = vocabulary.bytes[token]
        if self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def _pieces(tokenizer: Tokenizer, source: str, count: int) -> list[bytes]:
    decoder = json.dumps(_stages(tokenizer)["decoder"])
    if '"ByteLevel"' in decoder or "ByteFallback" in decoder:
        reader = LLTokenizer(source, count, 0, slices=[])
        return [reader.decode_bytes([id_]) for id_ in range(count)]
    # No token is part of a character here, so each is what it adds to a text that has begun.
    once = tokenizer.decode_batch([[id_] for id_ in range(count)], False)
    twice = tokenizer.decode_batch([[id_, id_] for id_ in range(count)], False)
    return [both.removeprefix(first).encode() for first, both in zip(once, twice, strict=True)]


def _stages(tokenizer: Tokenizer) -> dict[str, Any]:
    """Its JSON without its vocabulary, which takes a second to write and read again."""
    bare = Tokenizer(BPE())
    bare.normalizer, bare.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    bare.decoder = tokenizer.decoder
    return dict(json.loads(bare.to_str()))


def _without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Also without the space that some tokenizers put before a text."""
    parts = _stages(tokenizer)
    for stage in ("normalizer", "pre_tokenizer"):
        text = json.dumps(parts[stage]).replace(
            '"add_prefix_space": true', '"add_prefix_space": false'
        )
        for scheme in ("first", "always"):
            text = text.replace(f'"prepend_scheme": "{scheme}"', '"prepend_scheme": "never"')
        parts[stage] = json.loads(text.replace('"prepend": "\\u2581"', '"prepend": ""'))
    plain = Tokenizer.from_str(json.dumps(parts))
    plain.model = tokenizer.model
    return plain
