"""Notices a run of tokens that repeats exactly."""

import numpy as np

LONGEST_PERIOD = 1024
LEAST_REPEATED = 384  # tokens

_PERIODS = np.arange(LONGEST_PERIOD, 0, -1)
# Saying something twice can be deliberate, so a cycle needs its third copy.
_NEEDED = np.maximum(LEAST_REPEATED, 2 * _PERIODS)


class CycleWatch:
    def __init__(self) -> None:
        self._recent = np.full(LONGEST_PERIOD, -1)
        self._runs = np.zeros(LONGEST_PERIOD, np.int64)  # tokens that matched, for each period

    def add(self, token: int) -> int | None:
        """The cycle's period, once there is one."""
        self._runs += 1
        self._runs *= self._recent == token
        self._recent[:-1], self._recent[-1] = self._recent[1:], token
        cycling = self._runs >= _NEEDED
        return int(_PERIODS[cycling].min()) if cycling.any() else None
