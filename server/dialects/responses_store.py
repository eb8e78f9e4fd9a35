"""Recent responses, in memory, for `previous_response_id`. Each API key sees only its own."""

import json
import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from server.conversation import Message
from server.dialects.responses_request import Item, as_messages
from server.dialects.writer import Json
from server.errors import ApiError
from server.replies import encode

OVERHEAD = 400  # bytes for each object that we hold, roughly


@dataclass(eq=False)
class History:
    """The messages that one turn has added to those before it. Turns share what they continue."""

    messages: list[Message]
    earlier: "History | None" = field(default=None, repr=False)
    holders: int = 0  # its response, if that is stored, and each stored turn that continues it

    def all_messages(self) -> list[Message]:
        turns = [self]
        while turns[-1].earlier:
            turns.append(turns[-1].earlier)
        return [message for turn in reversed(turns) for message in turn.messages]


class _Entry(NamedTuple):
    response: str  # as JSON
    history: History
    items: list[str]

    @property
    def size(self) -> int:
        return len(self.response) + OVERHEAD * (1 + len(self.items))


class ResponseStore:
    """Safe to call from several threads. When it is full, the key that holds most makes room."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sizes: Counter[str] = Counter()
        self._entries: dict[str, OrderedDict[str, _Entry]] = defaultdict(OrderedDict)
        self._responses_by_item: dict[tuple[str, str], str] = {}
        self._lock = threading.RLock()

    def keep(self, owner: str, asked: History, response: Json) -> None:
        reply = as_messages([Item.model_validate(item) for item in response["output"]])
        history = History(asked.messages + reply, asked.earlier)
        entry = _Entry(encode(response), history, [item["id"] for item in response["output"]])
        with self._lock:
            self._entries[owner][response["id"]] = entry
            self._responses_by_item |= {(owner, item): response["id"] for item in entry.items}
            self._sizes[owner] += entry.size + _hold(history)
            while self._sizes.total() > self._capacity:
                ((largest, _),) = self._sizes.most_common(1)
                self.delete(largest, next(iter(self._entries[largest])))

    def response(self, owner: str, response_id: str) -> str:
        """As JSON."""
        return self._entry(owner, response_id).response

    def history(self, owner: str, response_id: str) -> History:
        return self._entry(owner, response_id, "previous_response_id").history

    def item(self, owner: str, item_id: str) -> Item:
        if (response_id := self._responses_by_item.get((owner, item_id))) is None:
            raise _gone("Item", item_id, "input")
        output = json.loads(self.response(owner, response_id))["output"]
        return Item.model_validate(next(item for item in output if item["id"] == item_id))

    def delete(self, owner: str, response_id: str) -> None:
        with self._lock:
            entry = self._entry(owner, response_id)
            del self._entries[owner][response_id]
            self._sizes[owner] -= entry.size + _release(entry.history)
            for item in entry.items:
                del self._responses_by_item[owner, item]

    def _entry(self, owner: str, response_id: str, param: str | None = None) -> _Entry:
        with self._lock:
            if response_id not in self._entries[owner]:
                raise _gone("Response", response_id, param)
            self._entries[owner].move_to_end(response_id)
            return self._entries[owner][response_id]


def _hold(turn: History | None) -> int:
    """Returns the bytes that nothing held before."""
    size = 0
    while turn:
        turn.holders += 1
        if turn.holders > 1:
            break
        size, turn = size + sum(map(_size, turn.messages)), turn.earlier
    return size


def _release(turn: History | None) -> int:
    """Returns the bytes that nothing holds any longer."""
    size = 0
    while turn:
        turn.holders -= 1
        if turn.holders:
            break
        size, turn = size + sum(map(_size, turn.messages)), turn.earlier
    return size


def _size(message: Message) -> int:
    texts = [
        message.content,
        message.reasoning,
        message.call_id,
        *(t for call in message.calls for t in call),
    ]
    objects = 1 + len(message.calls) + len(message.omitted)
    return OVERHEAD * objects + sum(len(t) * (1 if t.isascii() else 4) for t in texts)


def _gone(kind: str, missing: str, param: str | None) -> ApiError:
    """In a request body it is a 400, because some clients retry a 404."""
    return ApiError(
        f"{kind} {missing!r:.100} is not found: it was not stored, was deleted, or has been "
        "forgotten to make room. Send the whole history instead.",
        param,
        status=400 if param else 404,
        code="previous_response_not_found" if param == "previous_response_id" else "not_found",
    )
