"""Tokenises a prompt so that only the template, and never the request, can write a control token.

Before rendering, `defuse` breaks each marker in the request's text with a secret. What is still
whole after rendering came from the template. If anything was broken, those whole markers are
renamed to secret names that only a second tokenizer knows, and the broken ones are mended.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from parsers.cancellation import checkpoint
from server.conversation import SLICE
from server.errors import too_long
from server.prompt.chunks import ChunkedTokenizer, UnbrokenError

EXACT_COUNT = 400_000  # characters past the context; with more, the tokens are estimated
SAMPLE = 20_000  # characters
_TAG_LIKE = re.compile(r"[<\[\]◁].+[>\[\]▷]")


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer, template: str, markers: Iterable[str]) -> None:
        """`markers` are the format's, whether or not they are tokens."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.plain = tokenizer
        self._secret = f"Q{secrets.token_hex(8)}Q"
        markers = set(markers)
        added = tokenizer.get_added_tokens_decoder()
        # Some vocabularies add runs of spaces or HTML tags, which are text like any other.
        controls = {
            token.content
            for token in added.values()
            if token.special
            or token.content in markers
            or (
                _TAG_LIKE.fullmatch(text := token.content)
                and (text in template or {*"|｜"} & {*text})
            )
        }
        self._aliases = {
            text: f"\x00{self._secret[::-1]}{i}\x00" for i, text in enumerate(controls)
        }
        self._controls = _any_of(controls)
        self._fragile = _any_of(text for text in controls | markers if len(text) > 1)
        self._reach = max(map(len, controls | markers), default=0)
        self._guarded = Tokenizer(tokenizer.model)
        self._guarded.normalizer = tokenizer.normalizer
        self._guarded.pre_tokenizer = tokenizer.pre_tokenizer
        names = {
            id_: self._aliases.get(token.content, token.content) for id_, token in added.items()
        }
        self._guarded.add_tokens(
            [_renamed(token, names[id_], controls) for id_, token in added.items()]
        )
        self._real_ids = {self._guarded.token_to_id(name): id_ for id_, name in names.items()}
        self._plain_chunks = ChunkedTokenizer(tokenizer)
        self._guarded_chunks = ChunkedTokenizer(self._guarded)
        self._opening, self._closing = _wrapping(tokenizer)

    def defuse(self, value: Any) -> Any:
        """Any JSON value, with the markers in its strings and keys broken."""
        if isinstance(value, str):
            is_clean = len(value) <= SLICE and not self._fragile.search(value)
            return value if is_clean else "".join(self._broken(value))
        checkpoint()
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return [self.defuse(item) for item in value] if isinstance(value, list) else value

    def _broken(self, text: str) -> Iterator[str]:
        for first in range(0, len(text), SLICE):
            checkpoint()
            end, start, pieces = first + SLICE, first, []
            # Markers may overlap each other, and the slice's end.
            while (
                found := self._fragile.search(text, start, end + self._reach)
            ) and found.start() < end:
                pieces.append(text[start : found.start() + 1])
                start = found.start() + 1
            yield self._secret.join([*pieces, text[start:end]])

    def mend(self, text: str) -> str:
        return text.replace(self._secret, "")

    def encode(
        self,
        rendered: str,
        limit: int | None,
        *,
        add_special_tokens: bool = False,
        tenant: str = "",
    ) -> list[int]:
        """Raises if the prompt leaves no room under `limit` for a reply."""
        ids: list[int] = []
        try:
            for chunk, share in self.chunks(rendered, add_special_tokens, tenant):
                ids += chunk
                if limit and len(ids) >= limit and (1 - share) * len(rendered) > EXACT_COUNT:
                    raise too_long(limit, f"about {round(len(ids) / share)}")
        except UnbrokenError:
            # It is probably too long as well, and that is an error which clients act on.
            sample = len(self._plain_chunks.encode(rendered[-SAMPLE:]))
            if limit and (estimate := sample * len(rendered) // SAMPLE) >= limit:
                raise too_long(limit, f"about {estimate}") from None
            raise
        if limit and len(ids) >= limit:
            raise too_long(limit, str(len(ids)))
        return ids

    def chunks(
        self, rendered: str, add_special_tokens: bool, tenant: str
    ) -> Iterator[tuple[Sequence[int], float]]:
        """The tokens in runs, each with the share of the text that is done."""
        is_clean = self._secret not in rendered
        if not is_clean:
            rendered = "".join(map(self._aliased, self._sections(rendered)))
        chunked = self._plain_chunks if is_clean else self._guarded_chunks
        opening = self._opening if add_special_tokens else []
        for ids, end in chunked.chunks(rendered, tenant):
            real = ids if is_clean else list(map(self._real_ids.get, ids, ids))
            yield [*opening, *real] if opening else real, end / len(rendered)
            opening = []
        yield opening + (self._closing if add_special_tokens else []), 1

    def _sections(self, text: str) -> Iterator[str]:
        """A huge text in parts, each of which ends at a secret, where no whole marker can lie."""
        start = 0
        while (at := text.find(self._secret, start + SLICE)) >= 0:
            checkpoint()
            yield text[start:at]
            start = at + len(self._secret)
        yield text[start:]

    def _aliased(self, text: str) -> str:
        return self.mend(self._controls.sub(lambda found: self._aliases[found[0]], text))

    def decode(self, tokens: list[int]) -> str:
        return str(self.plain.decode_batch([tokens], skip_special_tokens=False)[0])


def _wrapping(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before a text, and after it."""
    encoding = tokenizer.encode("a")
    own = [index for index, added in enumerate(encoding.special_tokens_mask) if not added]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def _renamed(token: AddedToken, name: str, controls: set[str]) -> AddedToken:
    normalized = token.normalized and token.content not in controls
    return AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=normalized)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Branches by character, so that thousands of reserved tokens cost no more than a few."""

    def branch(rests: list[str]) -> str:
        groups: dict[str, list[str]] = {}
        for rest in filter(None, rests):
            groups.setdefault(rest[0], []).append(rest[1:])
        options = [re.escape(first) + branch(others) for first, others in groups.items()]
        if len(options) == 1 and "" not in rests:
            return options[0]
        return f"(?:{'|'.join(options)})" + "?" * ("" in rests) if options else ""

    return re.compile(branch(list(texts)) or "(?!)")
