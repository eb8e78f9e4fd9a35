"""Puts each tool result after its call, however a client has ordered and named them."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, groupby

from parsers.shapes import Format
from server.conversation import Message, PastCall
from server.prompt import wording
from server.prompt.call_ids import fitted


@dataclass
class _Exchange:
    call: PastCall
    result: Message | None = None


def paired(messages: list[Message], format: Format) -> Iterator[Message]:
    """Every call gets an id of its own, and one result that bears its id and name. Results are in
    their calls' order, which is all that many templates show of who answers whom. A result that
    answers no call becomes the user's words.
    """
    numbers, used = count(), set[str]()
    for message, exchanges in _turns(messages):
        calls = []
        for exchange in exchanges:
            call, number = exchange.call, next(numbers)
            call_id = (
                call.id if call.id and call.id not in used else f"{call.id or 'call'}_{number}"
            )
            used.add(call_id)
            calls.append(call._replace(id=fitted(format, call_id, call.name, number)))
        yield message._replace(calls=tuple(calls))
        for call, exchange in zip(calls, exchanges, strict=True):
            result = exchange.result or Message("tool", wording.NO_RESULT)
            yield result._replace(call_id=call.id, name=call.name)


def _turns(messages: list[Message]) -> list[tuple[Message, list[_Exchange]]]:
    turns: list[tuple[Message, list[_Exchange]]] = []
    unanswered: dict[str, deque[_Exchange]] = {}  # by id, from the latest turn that has that id
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            for message in run:
                turns.append((message, [_Exchange(call) for call in message.calls]))
                by_id: dict[str, deque[_Exchange]] = defaultdict(deque)
                for exchange in turns[-1][1]:
                    by_id[exchange.call.id].append(exchange)
                unanswered |= by_id
            continue
        unmatched = []
        for result in run:
            waiting = unanswered.get(result.call_id)
            if waiting and waiting[0].result is None:
                waiting.popleft().result = result
            else:
                unmatched.append(result)
        # Ids that match nothing tell us nothing, so those results go by their order.
        free = iter([e for e in turns[-1][1] if e.result is None] if turns else [])
        for result in unmatched:
            if unfilled := next(free, None):
                unfilled.result = result
            else:
                turns.append((Message("user", wording.describe_result(result.content)), []))
    return turns
