"""Tokenises a long text in chunks, with the same result as all at once.

That bounds the tokenizer's memory, which is hundreds of bytes a character, and lets the work stop.
And since a history grows only at its end, an agent's next turn finds most of its chunks cached.
"""

import hashlib
import re
import threading
from array import array
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import pairwise

from cachetools import LRUCache
from tokenizers import Tokenizer

from parsers.cancellation import checkpoint
from server import limits
from server.errors import ApiError

CHUNK = 4096  # characters, at least
CONTEXT = 96  # characters on each side of a cut; no added token is this long
CACHE_BYTES = 64 << 20
ENTRY_BYTES = 300
# Pre-tokenizers end a word at each of these places, however the text began.
_CUT = re.compile(r"(?<=[^\W_])[\t\n\r!-&(-/:-@\[-^`{-~、。，]|(?<=\S) ")


class UnbrokenError(ApiError):
    def __init__(self) -> None:
        limit = limits.UNBROKEN_CHARACTERS
        super().__init__(f"The text runs on for more than {limit} characters without a word break.")


class ChunkedTokenizer:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cache = LRUCache[bytes, "array[int]"](CACHE_BYTES, lambda a: ENTRY_BYTES + 4 * len(a))
        self._lock = threading.Lock()
        self._long_run = threading.Lock()  # One at a time, for the memory that it takes.
        # If the text is not split into words first, only the vocabulary says where a token can lie.
        self._pairs: set[tuple[str, str]] | None = None
        if len({*tokenizer.encode("a b", add_special_tokens=False).word_ids}) == 1:
            tokens = tokenizer.get_vocab(with_added_tokens=False)
            self._pairs = {pair for token in tokens for pair in pairwise(token)}

    def chunks(self, text: str, tenant: str) -> Iterator[tuple["array[int]", int]]:
        """Each chunk's tokens, and where it ends. Tenants share no cached chunk."""
        start = 0
        while start < len(text):
            ids, start = self._next_chunk(text, start, tenant)
            yield ids, start

    def _next_chunk(self, text: str, start: int, tenant: str) -> tuple["array[int]", int]:
        """The text before a chunk is tokenised with it, because a text's start is special."""
        first, last = max(start - CONTEXT, 0), start + limits.UNBROKEN_CHARACTERS
        for end in _candidates(text, start + CHUNK, min(last, len(text))):
            checkpoint()
            key = hashlib.sha256(
                f"{tenant!r} {start - first} {end - first} {text[first : end + CONTEXT]}".encode()
            ).digest()
            with self._lock:
                ids = self._cache.get(key)
            if ids is None:
                ids = array("I")  # If it stays empty, there can be no cut here.
                if end == len(text) or self._is_boundary(text, end):
                    skipped = len(self.encode(text[first:start]))
                    ids.extend(self.encode(text[first:end])[skipped:])
                with self._lock:
                    self._cache[key] = ids
            if ids or end == len(text):
                return ids, end
        raise UnbrokenError

    def _is_boundary(self, text: str, at: int) -> bool:
        """Whether no token can lie across it, whatever comes before the context or after it."""
        before = self.encode(text[at - CONTEXT : at])
        both = self._tokenizer.encode(text[at - CONTEXT : at + CONTEXT], add_special_tokens=False)
        cut = len(before)
        if not 0 < cut < len(both) or both.ids[:cut] != before:
            return False
        if both.word_ids[cut - 1] != both.word_ids[cut]:
            return True
        left, right = (str(self._tokenizer.id_to_token(i)) for i in both.ids[cut - 1 : cut + 1])
        return self._pairs is not None and (left[-1], right[0]) not in self._pairs

    def encode(self, text: str) -> list[int]:
        """All at once."""
        with self._long_run if len(text) > 16 * CHUNK else nullcontext():
            checkpoint()
            # The batch call is the one that lets go of the GIL.
            (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
            return list(encoding.ids)


def _candidates(text: str, at: int, last: int) -> Iterator[int]:
    """Places to cut, ever further apart. The text's end is one, if it is within reach."""
    stride = 1
    while found := _CUT.search(text, at, last):
        yield found.start()
        at, stride = found.start() + stride, min(2 * stride, CHUNK)
    if last == len(text):
        yield last
