"""Predicts how long a step will take on this device, and learns from how long it did."""

import math

from runtime.network import CostShares

SHARPNESS = 4  # of the corner between a step bound by memory and one bound by arithmetic
LEARNING_RATE = 0.2


class StepCosts:
    """Work is counted in rows. A step of one row takes `floor` seconds, the time to read its
    weights; a large one takes `per_row` for each unit of work.
    """

    def __init__(self, shares: CostShares, floor: float, per_row: float) -> None:
        self.floor = floor
        self.per_row = per_row
        self._shares = shares

    def work(self, start: int, rows: int, outputs: int) -> float:
        shares = self._shares
        return rows * (1 + shares.attention * (start + rows / 2)) + shares.output * outputs

    def reading(self, work: float = math.inf) -> float:
        """The time to read a step's weights. More rows choose more experts between them."""
        _, output, experts, chosen = self._shares
        touched = 1 - (1 - chosen) ** max(work / (1 + output), 1)
        return float(self.floor * (1 - experts + experts * touched / chosen))

    def rows_within(self, start: int, work: float) -> int:
        return int(work / self.work(start, 1, 0))

    def seconds(self, work: float) -> float:
        return float(
            (self.reading(work) ** SHARPNESS + (self.per_row * work) ** SHARPNESS)
            ** (1 / SHARPNESS)
        )

    def observe(self, work: float, seconds: float) -> None:
        """Each of the two figures takes its share of the blame for the error."""
        predicted = self.seconds(work)
        error = min(max(seconds / predicted, 0.5), 2)  # one hiccup must not mislead us
        memory_share = (self.reading(work) / predicted) ** SHARPNESS
        self.floor *= error ** (LEARNING_RATE * memory_share)
        self.per_row *= error ** (LEARNING_RATE * (1 - memory_share))
