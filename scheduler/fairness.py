"""Shares the engine evenly between API keys, and each key's share between its requests."""

from collections import Counter
from collections.abc import Callable, Iterable

from scheduler.sequence import Sequence


class Shares:
    """How many slots each key and each request holds."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._running = list(running)
        self._by_owner = Counter(sequence.owner for sequence in self._running)
        self._by_request = Counter(sequence.request for sequence in self._running)

    def in_turn(
        self, sequences: Iterable[Sequence], size: Callable[[Sequence], int] = lambda _: 1
    ) -> list[Sequence]:
        """Orders sequences as if keys, and a key's requests, took turns. Ties keep their order."""
        ordered = list(sequences)
        levels: list[tuple[Counter, Callable[[Sequence], object]]] = [
            (self._by_request.copy(), lambda sequence: sequence.request),
            (self._by_owner.copy(), lambda sequence: sequence.owner),
        ]
        for totals, holder in levels:
            held = {}
            for sequence in ordered:
                totals[holder(sequence)] += size(sequence)
                held[sequence] = totals[holder(sequence)]
            ordered.sort(key=held.__getitem__)
        return ordered

    def first_to_yield(self) -> Sequence:
        """The youngest sequence of the largest request of the key that holds most."""
        return max(self._running, key=self._preemption_order)

    def displaced_by(self, waiting: Sequence) -> Sequence | None:
        """The sequence that should make room, if that leaves the shares more even."""
        if not self._running:
            return None
        rival = self.first_to_yield()
        if self._by_owner[rival.owner] > self._by_owner[waiting.owner] + 1:
            return rival
        own = (sequence for sequence in self._running if sequence.owner == waiting.owner)
        rival = max(own, key=self._preemption_order, default=waiting)
        is_fairer = self._by_request[rival.request] > self._by_request[waiting.request] + 1
        return rival if is_fairer else None

    def _preemption_order(self, sequence: Sequence) -> tuple[int, int, int]:
        return self._by_owner[sequence.owner], self._by_request[sequence.request], sequence.id
