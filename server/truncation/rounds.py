"""Finds where a history may be cut, and what must stay of the messages before each such place.

A round is the user's messages, if there are any, the assistant's turn after them, and the results
of that turn's calls. A task is what the user says at the start, or after an answer. What the user
says after a call is a remark: it may be a correction or a tool's picture, and the task goes on.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parsers.cancellation import checkpoint
from server.conversation import Message


class Round(NamedTuple):
    """All three fields are places in the history. The task and the remark are the latest ones
    before `start`, and each is empty if this round begins with one that replaces it.
    """

    start: int
    task: Sequence[int] = ()
    remark: Sequence[int] = ()

    @property
    def pinned(self) -> set[int]:
        return {*self.task, *self.remark}


def find_rounds(messages: list[Message], sizes: list[int], full_size: int) -> list[Round]:
    """The first round starts at 0. Later messages do not move an earlier start, unless one is the
    late result of a call before that start.

    User messages in a row are one task or remark until their `sizes` reach `full_size`. The next
    then begins another, or a history that only the user has written could never be cut.
    """
    rounds = [Round(0)]
    task: list[int] = []
    remark: list[int] = []
    unanswered: dict[str, int] = {}  # the place of the latest turn that has each call id
    previous: Message | None = None
    said = 0  # the size of the latest task or remark
    for index, message in _spoken(messages):
        if message.role == "user":
            if previous is None or (previous.role == "user" and said < full_size):
                (remark or task).append(index)
            elif previous.role == "tool" or previous.calls or (previous.role == "user" and remark):
                rounds.append(Round(index, task))
                remark, said = [index], 0
            else:
                rounds.append(Round(index))
                task, remark, said = [index], [], 0
            said += sizes[index]
        elif message.role == "assistant":
            if previous and previous.role == "tool":
                rounds.append(Round(index, task, remark))
            unanswered |= {call.id: index for call in message.calls}
        else:
            # A result may come after other turns. All from its call to here is then one round.
            called = unanswered.pop(message.call_id, index)
            while rounds[-1].start > called:
                rounds.pop()
        previous = message
    return rounds


def kept_messages(messages: list[Message], first: Round) -> list[Message]:
    """The history from `first` on, after all earlier instructions and what the round works on.

    A task stays for as long as any of its rounds does. So the result begins with the user, as
    strict templates demand, and a new task at the end does not change the cached start.
    """
    dropped = set(dropped_places(messages, first))
    return [message for index, message in enumerate(messages) if index not in dropped]


def dropped_places(messages: list[Message], first: Round) -> list[int]:
    pinned = first.pinned
    return [index for index, _ in _spoken(messages[: first.start]) if index not in pinned]


def _spoken(messages: list[Message]) -> Iterator[tuple[int, Message]]:
    for index, message in enumerate(messages):
        checkpoint()
        if message.role != "system":
            yield index, message
