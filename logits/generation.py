"""One reply in the making, as the processors see it."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from logits.guide import Guide
from logits.settings import Sampling
from logits.steering import Steering
from parsers.parser import Parser
from parsers.transitions import Phase
from parsers.vocabulary import TokenDecoder, Vocabulary


@dataclass(eq=False)
class Generation:
    vocabulary: Vocabulary
    prompt: list[int]
    sampling: Sampling
    parser: Parser
    decoder: TokenDecoder
    steering: Steering
    guide: Guide | None = None
    free_text: bool = True  # whether the grammar, if there is one, leaves content free
    tokens: list[int] = field(default_factory=list)
    read: int = 0  # tokens given to the parser; steering may be holding later ones
    counts: Counter[int] = field(default_factory=Counter)
    error: Exception | None = None  # set by whatever fails, so that only this reply does

    @property
    def phase(self) -> Phase:
        return self.parser.phase

    @cached_property
    def prompt_vocabulary(self) -> np.ndarray:
        return np.unique(self.prompt)

    def mask(self) -> bytearray:
        """A bit for each token that the grammar allows next."""
        assert self.guide
        return self.guide.allowed(self.phase is Phase.CALL)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.counts[token] += 1

    def truncate(self, length: int) -> None:
        if self.guide:
            self.guide.take_back(len(self.tokens) - length)
        self.counts -= Counter(self.tokens[length:])
        del self.tokens[length:]
