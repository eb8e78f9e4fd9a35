"""What a reply is made of, as it is written."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int
    name: str


@dataclass(slots=True)
class CallArguments:
    """More of the JSON object of the call that started last."""

    index: int
    text: str


@dataclass(slots=True)
class CallEnd:
    """Only a call that ends is whole. The index of one that does not is never used again."""

    index: int


@dataclass(slots=True)
class Rejected:
    """A frame that is not delivered as a call."""

    reason: str
    text: str


Event = Reasoning | Content | CallStart | CallArguments | CallEnd | Rejected


@dataclass
class Call:
    name: str
    arguments: str  # a JSON object


@dataclass
class Turn:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    rejected: list[Rejected] = field(default_factory=list)


def fold(events: Iterable[Event]) -> Turn:
    turn = Turn()
    reasoning: list[str] = []
    content: list[str] = []
    arguments: list[str] = []
    name = ""
    for event in events:
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Content(text):
                content.append(text)
            case CallStart():
                name, arguments = event.name, []
            case CallArguments():
                arguments.append(event.text)
            case CallEnd():
                turn.calls.append(Call(name, "".join(arguments)))
            case Rejected():
                turn.rejected.append(event)
    turn.reasoning, turn.content = "".join(reasoning), "".join(content)
    return turn
