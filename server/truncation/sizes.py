"""Estimates how many tokens each message adds to a prompt, without rendering the history."""

from dataclasses import replace
from typing import Any, NamedTuple

from parsers.cancellation import checkpoint
from server.conversation import Conversation, Message, PastCall
from server.prompt.renderer import Renderer

SAMPLE = 1000  # characters, from each of a long text's start, middle and end

_EARLIER_THOUGHT, _CURRENT_THOUGHT = "qzj", "jzq"
_QUESTION = Message("user", "a")
_TRIAL_TURNS = [
    Message("assistant", "b", _EARLIER_THOUGHT),
    Message("user", "c"),
    Message("assistant", reasoning=_CURRENT_THOUGHT, calls=(PastCall("d", "e", "{}"),)),
    Message("tool", "f", call_id="d"),
]


class Sizes(NamedTuple):
    opening: int  # the tools, the instructions that lead the history, and the template's own text
    messages: list[int]  # in which those leading instructions count as 0


def estimate_sizes(
    conversation: Conversation, renderer: Renderer, variables: dict[str, Any], tenant: str
) -> Sizes:
    """A short trial shows what the template puts around a message, and which thoughts it shows.

    Many templates leave out the thoughts before the last user message. To count those would make
    steps that look large, but free little.
    """

    def render(turns: list[Message]) -> str:
        return renderer.text(replace(conversation, messages=turns), variables)

    def count(text: str) -> int:
        return len(renderer.tokenizer.encode(text, None, tenant=tenant))

    def estimate(text: str) -> int:
        if len(text) <= 3 * SAMPLE:
            return count(text)
        middle = len(text) // 2
        sample = text[:SAMPLE] + text[middle : middle + SAMPLE] + text[-SAMPLE:]
        return count(sample) * len(text) // len(sample)

    messages = conversation.messages
    trial = render([_QUESTION, *_TRIAL_TURNS])
    bare = count(render([_QUESTION]))
    framing = max((count(trial) - bare) // len(_TRIAL_TURNS), 1)
    shows_earlier, shows_current = _EARLIER_THOUGHT in trial, _CURRENT_THOUGHT in trial
    last_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)

    sizes = []
    for index, message in enumerate(messages):
        checkpoint()
        shows_thought = shows_current if index > last_user else shows_earlier
        texts = [message.content, message.reasoning if shows_thought else ""]
        texts += [call.name + call.arguments for call in message.calls]
        sizes.append(estimate("".join(texts)) + framing * max(len(message.calls), 1))

    lead = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    return Sizes(bare + sum(sizes[:lead]), [0] * lead + sizes[lead:])
