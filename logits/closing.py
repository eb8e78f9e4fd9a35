"""How to close a thought so that the model goes on as if it had closed it itself.

A bare closer in mid-sentence is something that no model has seen, and what follows it is often
another speaker's turn. So a thought is closed at the end of a sentence, and in the model's layout.
"""

import re
from collections.abc import Sequence

from parsers.scanner import markers
from parsers.shapes import thought_closer
from parsers.transitions import Phase, transitions
from parsers.vocabulary import Vocabulary

_SENTENCE_END = re.compile(r"""([.!?]["')*]*\s*|\n|[。！？])$""")
_LONGEST_MARKER = 32  # tokens


class Closing:
    def __init__(self, vocabulary: Vocabulary) -> None:
        format = vocabulary.format
        assert format.thinking
        self._vocabulary = vocabulary
        self._before, self._after = format.thinking.layout
        self._text = thought_closer(format)
        self._closer = vocabulary.encode(self._text)
        self.length = len(vocabulary.encode(self._before + self._text + self._after))
        edges = transitions(format, calls=True)[Phase.THINKING]
        self._exits = markers(*(m for m, target in edges.items() if target is not Phase.THINKING))

    def own_rest(self, written: list[int], sampled: int) -> list[int] | None:
        """The rest of the closer, if the model is writing it anyway."""
        rest = self._closer[self._begun(written) :]
        return rest if sampled == rest[0] else None

    def here(self, written: list[int]) -> list[int]:
        """The tokens that close the thought straight after what is written."""
        if begun := self._begun(written):
            return self._closer[begun:] + self._vocabulary.encode(self._after)
        last = self._vocabulary.spell(written[-1]) if written else ""
        before = "" if last.endswith(self._before) else self._before
        return self._vocabulary.encode(before + self._text + self._after)

    def in_place_of(self, last: int) -> list[int]:
        """The tokens that replace a sentence's last token, and close the thought. That token is
        written again because a model joins a full stop and the newline after it into one.
        """
        ending = self._vocabulary.spell(last).rstrip()
        return self._vocabulary.encode(ending + self._before + self._text + self._after)

    def last_sentence_end(self, tokens: Sequence[int], first: int) -> int | None:
        """The position, from `first` on, of the last token that is known to end a sentence."""
        following = ""
        for position in range(len(tokens) - 1, first - 1, -1):
            text = self._vocabulary.spell(tokens[position])
            # What follows tells a full stop from a decimal point.
            if self.may_end_sentence(tokens[position]) and (
                text[-1].isspace() or not text[-1].isascii() or following[:1].isspace()
            ):
                return position
            following = text
        return None

    def may_end_sentence(self, token: int) -> bool:
        text = self._vocabulary.spell(token)
        is_whole = (
            token not in self._vocabulary.seals and text.encode() == self._vocabulary.bytes[token]
        )
        return is_whole and bool(_SENTENCE_END.search(text))

    def may_be_closing(self, tokens: Sequence[int]) -> bool:
        """Whether the last tokens hold, or may begin, a marker that ends the thought."""
        text = "".join(map(self._vocabulary.spell, tokens[-_LONGEST_MARKER:]))
        return self._exits.find(text, 0, ended=False)[0] < len(text)

    def _begun(self, written: list[int]) -> int:
        closer = self._closer
        return max(n for n in range(len(closer)) if not n or written[-n:] == closer[:n])
