"""Follows sessions from turn to turn, so that the windows and snapshots of old turns do not crowd
out what other sessions need.

A session's newest turn is protected if it waits for a tool. The turn before stays, in case the last
message is edited, and so does the first, whose system prompt others share. The rest are spare.
"""

from dataclasses import dataclass

from runtime.batch import PAGE_SIZE
from scheduler.pages import Page, PagePool, Window
from scheduler.sequence import Sequence
from scheduler.snapshots import Snapshot, StateSlots

MOST_ON_A_PAGE = 64  # Short prompts after one system prompt would otherwise gather without end.

ResumePoints = frozenset[Window | Snapshot]


@dataclass(eq=False)
class Turn:
    own: ResumePoints
    previous: ResumePoints = frozenset()  # those of the turn before it
    first: ResumePoints = frozenset()  # and of its session's first turn


class Turns:
    def __init__(self, pages: PagePool, slots: StateSlots) -> None:
        self._pages = pages
        self._slots = slots
        # By the last full page of a turn's history, and then by the history's tokens after it.
        self._by_page: dict[Page, dict[tuple[int, ...], Turn]] = {}

    def end(self, sequence: Sequence, own: ResumePoints) -> None:
        """Call it before the sequence's own resume points are protected."""
        depth = sequence.history // PAGE_SIZE
        if not depth:
            return
        turn = Turn(own, first=own)
        if continued := self._continued(sequence):
            turn.previous, turn.first = continued.own, continued.first
            self._demote(continued.own, spare=False)
            self._demote(continued.previous - continued.own - continued.first - own, spare=True)
            continued.previous = frozenset()
        tail = sequence.tokens.between(depth * PAGE_SIZE, sequence.history)
        turns = self._by_page.setdefault(sequence.pages[depth - 1], {})
        turns[tuple(tail)] = turn
        if len(turns) > MOST_ON_A_PAGE:
            del turns[next(iter(turns))]

    def forget(self, page: Page) -> None:
        self._by_page.pop(page, None)

    def _continued(self, sequence: Sequence) -> Turn | None:
        """The latest turn whose whole history this sequence's history extends."""
        for depth in range(sequence.history // PAGE_SIZE, 0, -1):
            if turns := self._by_page.get(sequence.pages[depth - 1]):
                start = depth * PAGE_SIZE
                rest = sequence.tokens.between(start, min(start + PAGE_SIZE, sequence.history))
                for length in reversed(range(len(rest))):
                    if turn := turns.get(tuple(rest[:length])):
                        return turn
        return None

    def _demote(self, points: ResumePoints, spare: bool) -> None:
        for point in points:
            if isinstance(point, Snapshot):
                self._slots.demote(point, spare)
            else:
                self._pages.demote(point, spare)
