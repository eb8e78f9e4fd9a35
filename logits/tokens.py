"""The one owner of a request's tokens. The scheduler, drafter and processors all read it."""

from collections import Counter

COMPARED_AT_ONCE = 512


class Tokens:
    """A prompt, which a request's choices share, and then what has been written."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.written: list[int] = []
        self.counts: Counter[int] = Counter()  # of the written tokens

    def __len__(self) -> int:
        return len(self.prompt) + len(self.written)

    def between(self, start: int, stop: int) -> list[int]:
        edge = len(self.prompt)
        if stop <= edge:
            return self.prompt[start:stop]
        return self.prompt[start:] + self.written[max(start - edge, 0) : stop - edge]

    def append(self, token: int) -> None:
        self.written.append(token)
        self.counts[token] += 1

    def roll_back(self, count: int) -> None:
        """Takes back the last written tokens. Whatever was computed from them is void."""
        kept = len(self.written) - count
        self.counts -= Counter(self.written[kept:])
        del self.written[kept:]

    def shared_with(self, other: "Tokens") -> int:
        """The length of the start that both have."""
        shared = len(self.prompt) if self.prompt is other.prompt else 0
        while True:
            stop = shared + COMPARED_AT_ONCE
            shared += common_length(self.between(shared, stop), other.between(shared, stop))
            if shared < stop:
                return shared


def common_length(a: list[int], b: list[int]) -> int:
    if a == b:
        return len(a)
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))
