from dataclasses import dataclass, field

from scheduler.pages import Page
from scheduler.snapshots import State


@dataclass(eq=False)
class Sequence:
    """Tokens, and how far the model has got through them. There is no prefill phase and no decode
    phase: `computed` catches up with the tokens, and each time that it does, one more is sampled.
    """

    id: int
    tokens: list[int]
    root: Page  # of its tenant's prefix cache
    uncached: bool = False  # every prompt position needs logits, so none may be skipped
    pages: list[Page] = field(default_factory=list)
    computed: int = 0
    cached: int | None = None  # prompt tokens found in the cache when it was first admitted
    state: State | None = None  # of a recurrent model, after `computed` tokens
    landmarks: set[int] = field(default_factory=set)  # positions where that is worth saving

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def stride(self) -> int:
        """How far one step may take it."""
        ahead = (
            mark - self.computed for mark in self.landmarks if self.state and mark > self.computed
        )
        return min([self.pending, *ahead])
