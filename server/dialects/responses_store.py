"""Recent responses, in memory, for `previous_response_id`. Each API key sees only its own."""

import json
from collections import OrderedDict
from typing import NamedTuple

from server.conversation import Message
from server.dialects.responses_request import Item, as_messages
from server.dialects.writer import Json
from server.errors import ApiError

OVERHEAD = 400  # bytes for each object that we hold, roughly


class _Entry(NamedTuple):
    response: str  # as JSON
    history: list[Message]  # the whole of it, so that forgetting one entry breaks no other
    items: list[str]
    size: int


class ResponseStore:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._entries: OrderedDict[tuple[str, str], _Entry] = OrderedDict()
        self._responses_by_item: dict[tuple[str, str], str] = {}

    def keep(self, owner: str, history: list[Message], response: Json) -> None:
        history = history + as_messages([Item.model_validate(item) for item in response["output"]])
        text, items = json.dumps(response), [item["id"] for item in response["output"]]
        size = len(text) + sum(map(_size, history)) + OVERHEAD * (1 + len(items))
        self._entries[owner, response["id"]] = _Entry(text, history, items, size)
        self._responses_by_item |= {(owner, item): response["id"] for item in items}
        self._size += size
        while self._size > self._capacity:
            self.delete(*next(iter(self._entries)))

    def response(self, owner: str, response_id: str) -> Json:
        return dict(json.loads(self._entry(owner, response_id).response))

    def history(self, owner: str, response_id: str) -> list[Message]:
        return self._entry(owner, response_id, "previous_response_id").history

    def item(self, owner: str, item_id: str) -> Item:
        if (response_id := self._responses_by_item.get((owner, item_id))) is None:
            raise _gone("Item", item_id, "input")
        output = self.response(owner, response_id)["output"]
        return Item.model_validate(next(item for item in output if item["id"] == item_id))

    def delete(self, owner: str, response_id: str) -> None:
        entry = self._entry(owner, response_id)
        del self._entries[owner, response_id]
        self._size -= entry.size
        for item in entry.items:
            del self._responses_by_item[owner, item]

    def _entry(self, owner: str, response_id: str, param: str | None = None) -> _Entry:
        if (owner, response_id) not in self._entries:
            raise _gone("Response", response_id, param)
        self._entries.move_to_end((owner, response_id))
        return self._entries[owner, response_id]


def _size(message: Message) -> int:
    texts = [
        message.content,
        message.reasoning,
        message.call_id,
        *(t for call in message.calls for t in call),
    ]
    return OVERHEAD * (1 + len(message.calls)) + sum(
        len(t) * (1 if t.isascii() else 4) for t in texts
    )


def _gone(kind: str, missing: str, param: str | None) -> ApiError:
    """In a request body it is a 400, because some clients retry a 404."""
    return ApiError(
        f"{kind} {missing!r:.100} is not found: it was not stored, was deleted, or has been "
        "forgotten to make room. Send the whole history instead.",
        param,
        status=400 if param else 404,
        code="previous_response_not_found" if param == "previous_response_id" else "not_found",
    )
