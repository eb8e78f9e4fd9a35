"""Predicts how long a step will take on this device, and learns from how long it did."""

SHARPNESS = 4  # of the corner between a step bound by memory and one bound by arithmetic
LEARNING_RATE = 0.2


class StepCosts:
    """Work is counted in rows. A small step takes `floor` seconds, the time to read the weights;
    a large one takes `per_row` for each unit of work.
    """

    def __init__(self, attention: float, output: float, floor: float, per_row: float) -> None:
        self.floor = floor
        self.per_row = per_row
        self._attention = attention
        self._output = output

    def work(self, start: int, rows: int, outputs: int) -> float:
        return rows * (1 + self._attention * (start + rows / 2)) + self._output * outputs

    def rows_within(self, start: int, work: float) -> int:
        return int(work / self.work(start, 1, 0))

    def seconds(self, work: float) -> float:
        return float(
            (self.floor**SHARPNESS + (self.per_row * work) ** SHARPNESS) ** (1 / SHARPNESS)
        )

    def observe(self, work: float, seconds: float) -> None:
        """Each of the two figures takes its share of the blame for the error."""
        predicted = self.seconds(work)
        error = min(max(seconds / predicted, 0.5), 2)  # one hiccup must not mislead us
        memory_share = (self.floor / predicted) ** SHARPNESS
        self.floor *= error ** (LEARNING_RATE * memory_share)
        self.per_row *= error ** (LEARNING_RATE * (1 - memory_share))
