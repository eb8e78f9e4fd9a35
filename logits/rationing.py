"""Keeps slow grammars from holding up a step. One mask may take half a second, and a batch may
hold a hundred of them.
"""

import time
from collections.abc import Iterator, Mapping
from typing import TypeVar

from logits.guide import Guide

SLOW_SECONDS = 0.01  # Work that takes less is not counted.
STEP_SECONDS = 0.1

Key = TypeVar("Key")


class Ration:
    """One step's time for one kind of slow work."""

    def __init__(self, hurried: bool) -> None:
        """In a `hurried` step, a grammar that has been slow before gets none."""
        self._hurried = hurried
        self._left = STEP_SECONDS

    def turns(self, guides: Mapping[Key, Guide | None]) -> Iterator[Key]:
        """Yields each key whose work may be done now, and times that work. Those with no grammar
        always may. The others go in order of the time that their request has had so far.
        """
        yield from (key for key, guide in guides.items() if not guide)
        guided = [(key, guide.usage) for key, guide in guides.items() if guide]
        for key, usage in sorted(guided, key=lambda pair: pair[1].slow_seconds):
            if self._left <= 0 or (self._hurried and usage.slow_seconds):
                return
            started = time.thread_time()
            yield key
            if (seconds := time.thread_time() - started) > SLOW_SECONDS:
                self._left -= seconds
                usage.slow_seconds += seconds
