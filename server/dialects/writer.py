"""What a dialect supplies to have a reply sent, streamed or whole."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from parsers.events import Event, Rejected
from scheduler.messages import Finish, Logprob, Request, Update
from server.errors import ApiError
from server.preparation import Prepared
from server.replies import RawJson, encode

Json = dict[str, Any]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Choice:
    """All that one sequence has produced so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.events: list[Event] = []
        self.logprobs: list[Logprob] = []
        self.finish: Finish | None = None

    @property
    def ending(self) -> Finish:
        assert self.finish
        return self.finish

    def notes(self) -> Json:
        """What was done to the reply, and what was kept out of it."""
        rejected = [
            {"reason": e.reason, "text": e.text} for e in self.events if isinstance(e, Rejected)
        ]
        interventions = [intervention._asdict() for intervention in self.ending.interventions]
        return {"interventions": interventions} | ({"rejected_calls": rejected} if rejected else {})


class Writer(ABC):
    """A stream is `opening`, `chunks` of each update, and `closing`; or it ends in `failure`."""

    id_prefix: str
    named_events = False  # each event has an `event:` line that repeats its type, and no [DONE]

    def __init__(self, model: str, prepared: Prepared) -> None:
        self.id = new_id(self.id_prefix)
        self.model = model
        self.created = int(time.time())
        self.choices = [Choice(request) for request in prepared.requests]
        self.call_ids = prepared.call_ids
        adjustments = [adjustment._asdict() for adjustment in prepared.adjustments]
        self.adjustments: Json = {"adjustments": adjustments} if adjustments else {}

    def record(self, index: int, update: Update) -> Iterable[Json]:
        choice = self.choices[index]
        choice.events += update.events
        choice.logprobs += update.logprobs
        choice.finish = update.end if isinstance(update.end, Finish) else None
        return self.chunks(index, update)

    def encode(self, chunks: Iterable[Json], *, last: bool = False) -> bytes:
        names = "event: {type}\n" if self.named_events else ""
        text = "".join(f"{names.format_map(c)}data: {encode(c)}\n\n" for c in chunks)
        return (text + "data: [DONE]\n\n" * (last and not self.named_events)).encode()

    @abstractmethod
    def opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def chunks(self, index: int, update: Update) -> Iterator[Json]: ...

    @abstractmethod
    def keep_alive(self) -> Json:
        """A real event that says nothing. Some clients time out on comments."""

    @abstractmethod
    def closing(self) -> Iterator[Json]: ...

    def failure(self, error: ApiError) -> Json:
        return error.for_openai()

    @abstractmethod
    def whole(self) -> Json: ...


def token_text(token: bytes) -> str:
    return token.decode(errors="replace")


def logprob_entries(logprobs: list[Logprob]) -> list[RawJson]:
    """Each is written by itself, since one call for a million would hold the GIL for seconds."""

    def entry(token: bytes, logprob: float) -> Json:
        return {"token": token_text(token), "logprob": logprob, "bytes": list(token)}

    return [
        RawJson(encode(entry(*own[:2]) | {"top_logprobs": [entry(*b) for b in own.best]}))
        for own in logprobs
    ]
