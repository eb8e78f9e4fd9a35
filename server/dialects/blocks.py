"""For the APIs whose reply is a list of blocks, each opened, filled and closed in turn."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from parsers.events import CallArguments, CallEnd, CallStart, Content, Reasoning
from scheduler.messages import Update
from server.dialects.writer import Json, Writer, new_id
from server.preparation import Prepared

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""
    call_id: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    parts: list[str] = field(default_factory=list)
    whole: bool = True  # a call is not, until it ends

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWriter(Writer):
    named_events = True

    def __init__(self, model: str, prepared: Prepared) -> None:
        super().__init__(model, prepared)
        (self.choice,) = self.choices
        self.blocks: list[Block] = []
        self._open: Block | None = None

    def chunks(self, index: int, update: Update) -> Iterator[Json]:
        for event in update.events:
            if isinstance(event, CallStart):
                call_id = self.call_ids.new(event.name, event.index)
                yield from self._begin(
                    Block("call", len(self.blocks), event.name, call_id, whole=False)
                )
            elif isinstance(event, Content | Reasoning | CallArguments):
                kind: Kind = "text" if isinstance(event, Content) else "reasoning"
                if not isinstance(event, CallArguments) and not (
                    self._open and self._open.kind == kind
                ):
                    yield from self._begin(Block(kind, len(self.blocks)))
                self.blocks[-1].parts.append(event.text)
                yield from self.grown(self.blocks[-1], event.text)
            else:
                if isinstance(event, CallEnd):
                    self.blocks[-1].whole = True
                yield from self._close()
        if update.end:
            yield from self._close()

    def notes(self) -> Json:
        return self.choice.notes() | self.adjustments

    def _begin(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(block)
        self._open = block
        yield from self.opened(block)

    def _close(self) -> Iterator[Json]:
        block, self._open = self._open, None
        if block:
            yield from self.closed(block)

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...
