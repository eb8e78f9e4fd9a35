"""Saved states of recurrent layers. Such a model can resume only where it has one."""

from dataclasses import dataclass
from typing import Protocol, Self

from scheduler.pages import Page

MOST = 512


class State(Protocol):
    def copy(self) -> Self: ...

    @property
    def nbytes(self) -> int: ...


@dataclass(eq=False)
class _Snapshot:
    root: Page
    tokens: list[int]
    state: State
    size: int


class Snapshots:
    def __init__(self, initial: State, capacity: int) -> None:
        self._initial = initial
        self._capacity = capacity
        self._saved: list[_Snapshot] = []  # least recently used first

    def latest(self, root: Page, tokens: list[int]) -> tuple[int, State]:
        """The furthest position within `tokens` that has a state. Copy the state before use."""
        fitting = [s for s in self._saved if s.root is root and s.tokens == tokens[: len(s.tokens)]]
        if not fitting:
            return 0, self._initial
        best = max(fitting, key=lambda snapshot: len(snapshot.tokens))
        self._saved.remove(best)
        self._saved.append(best)
        return len(best.tokens), best.state

    def save(self, root: Page, tokens: list[int], state: State) -> None:
        if self.latest(root, tokens)[0] < len(tokens):
            self._saved.append(_Snapshot(root, tokens, state.copy(), state.nbytes))
        while (
            len(self._saved) > MOST
            or sum(snapshot.size for snapshot in self._saved) > self._capacity
        ):
            del self._saved[0]
