"""One reply in the making, as the processors see it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logits.guide import Guide
from logits.settings import Sampling
from logits.steering import Steering
from logits.tokens import Tokens
from parsers.parser import Parser
from parsers.transitions import Phase
from parsers.vocabulary import TokenDecoder, Vocabulary


@dataclass(eq=False)
class Generation:
    vocabulary: Vocabulary
    text: Tokens
    sampling: Sampling
    parser: Parser
    decoder: TokenDecoder
    steering: Steering
    guide: Guide | None = None
    free_text: bool = True  # whether the grammar, if there is one, leaves content free
    read: int = 0  # tokens given to the parser; steering may be holding later ones
    error: Exception | None = None  # set by whatever fails, so that only this reply does

    @property
    def prompt(self) -> list[int]:
        return self.text.prompt

    @property
    def tokens(self) -> list[int]:
        """Those that have been written."""
        return self.text.written

    @property
    def counts(self) -> Counter[int]:
        return self.text.counts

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

    def roll_back(self, count: int) -> None:
        if self.guide:
            self.guide.take_back(count)
        self.text.roll_back(count)
