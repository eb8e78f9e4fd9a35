"""Lowers the odds of a marker, whether it is one token or many.

A marker that is one token is simply biased. For a longer one, nobody can tell at its first token
whether that is the marker or an ordinary "<". So tokens that may be spelling it are held back,
and if they do spell it they are taken back, and their first position is sampled again with the
bias on the token that was chosen there.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from parsers.markers import SEAL
from parsers.patterns import write_pattern
from parsers.scanner import markers
from parsers.shapes import Format, Named, Slot, first_literal
from parsers.transitions import Phase, bare_frames
from parsers.vocabulary import Vocabulary


@dataclass(frozen=True)
class Guard:
    markers: tuple[str, ...]  # sealed
    phases: tuple[Phase, ...]
    bias: float
    enforced: bool = True
    report: tuple[str, str] | None = None  # the intervention's kind and reason, if it bites


def call_openers(format: Format, tools: Sequence[str]) -> tuple[str, ...]:
    if format.messages and (routing := format.messages.routing):
        return tuple(f" to={name}" for name in ([routing.prefix] if routing.prefix else tools))
    openers = [frame.opener for frame in format.frames if frame.opener]
    for frame in bare_frames(format):
        if isinstance(body := frame.bodies[0], Named) and not frame.listed:
            if SEAL.search(marker := first_literal(body.head)):
                openers.append(marker)
            else:  # Ordinary text begins a call only where it names a tool.
                lead = write_pattern(body.head.partition(Slot.NAME.value)[0], {Slot.ID: ""})
                openers += (lead + name for name in tools)
    return tuple(openers)


def call_phases(format: Format) -> tuple[Phase, ...]:
    """Where an opener starts a call."""
    if format.messages and format.messages.routing:
        return (Phase.HEADER,)
    in_thought = bool(format.thinking and format.thinking.ended_by_call)
    return (Phase.CONTENT, Phase.HEADER) + (Phase.THINKING,) * in_thought


class Guards:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._single: dict[Phase, list[tuple[int, Guard]]] = defaultdict(list)
        self._spelled: dict[Phase, dict[str, Guard]] = defaultdict(dict)
        self._retried: dict[int, dict[int, float]] = {}  # position: token: bias

    def add(self, guard: Guard) -> None:
        for phase in guard.phases:
            for marker in guard.markers:
                if (token := self._vocabulary.markers.ids.get(marker)) is not None:
                    self._single[phase].append((token, guard))
                else:
                    self._spelled[phase].setdefault(_bytewise(marker), guard)

    def single(self, phase: Phase) -> list[tuple[int, Guard]]:
        return self._single[phase]

    def retried(self, position: int) -> dict[int, float]:
        return self._retried.get(position, {})

    def review(self, phase: Phase, tokens: Sequence[int], first: int) -> tuple[int, Guard | None]:
        """Looks at tokens[first:], which nobody has seen yet. Returns the position up to which
        they are innocent, and the guard whose marker they spell from there, if they spell one.
        """
        if not (guards := self._spelled[phase]):
            return len(tokens), None
        seals, pieces = self._vocabulary.seals, self._vocabulary.bytes
        texts = [
            _bytewise(seals[token]) if token in seals else pieces[token].decode("latin-1")
            for token in tokens[first:]
        ]
        offset, marker = markers(*guards).find("".join(texts), 0, ended=False)
        for text in texts:
            if offset < len(text):
                break
            offset, first = offset - len(text), first + 1
        if marker and tokens[first] in self._retried.get(first, ()):
            return len(tokens), None  # it has won against the bias
        return first, guards[marker] if marker else None

    def retry(self, position: int, token: int, guard: Guard) -> None:
        self._retried.setdefault(position, {})[token] = guard.bias


def _bytewise(text: str) -> str:
    return text.encode("utf-8", "surrogatepass").decode("latin-1")
