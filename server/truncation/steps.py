"""Groups a history's rounds into the large steps by which its cut moves.

Each move of the cut costs a prefill of all that stays. The steps are laid out from the history's
start, and each depends only on the messages up to it. So every later turn finds the same steps
with no state kept, and its prompt begins as the last one did until another step has to go.
"""

from collections import Counter
from typing import NamedTuple

from parsers.cancellation import checkpoint
from server.conversation import Message
from server.truncation.rounds import Round, find_rounds
from server.truncation.sizes import Sizes

STEPS_PER_CONTEXT = 3


class Steps(NamedTuple):
    firsts: list[Round]  # the round that each begins with, oldest first
    newest: Round
    spare: int  # the tokens of the context that instructions, tools and the task now leave


def find_steps(messages: list[Message], sizes: Sizes, limit: int) -> Steps:
    """A step ends before the round that would make it larger than its share of the spare room."""
    room = limit - sizes.opening
    rounds = find_rounds(messages, sizes.messages, full_size=room // STEPS_PER_CONTEXT)
    ends = [later.start for later in rounds[1:]] + [len(messages)]
    firsts = [rounds[0]]
    spare = room
    step_size = task_size = remark_size = 0
    for round_, end in zip(rounds, ends, strict=True):
        by_role = Counter[str]()
        for index in range(round_.start, end):
            checkpoint()
            by_role[messages[index].role] += sizes.messages[index]
        # A task or a remark stays until the cut reaches the next one, so it counts from there.
        if by_role["user"] and round_.task:
            step_size += remark_size
            remark_size = by_role["user"]
        elif by_role["user"]:
            step_size += task_size + remark_size
            task_size, remark_size = by_role["user"], 0
        room -= by_role["system"]
        spare = max(room - task_size - remark_size, 0)
        size = by_role["assistant"] + by_role["tool"]
        if step_size and step_size + size > spare // STEPS_PER_CONTEXT:
            firsts.append(round_)
            step_size = 0
        step_size += size
    return Steps(firsts, rounds[-1], spare)
