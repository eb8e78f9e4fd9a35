"""Chooses how much of a history to drop. Estimates lay out the steps, and real prompts decide."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from parsers.cancellation import checkpoint
from server import limits
from server.conversation import Adjustment, Conversation, Message
from server.errors import ApiError, TooLongError
from server.prompt.chunks import UnbrokenError
from server.prompt.renderer import Prompt, Renderer
from server.truncation.rounds import Round, dropped_places, kept_messages
from server.truncation.sizes import Sizes, estimate_sizes
from server.truncation.steps import find_steps

USUAL_REPLY_TOKENS = 8192  # the most that is left for a reply that has no limit of its own
# A history with more characters than this for each token of context is not worth trying whole.
CHARACTERS_PER_TOKEN = 6


class Fitted(NamedTuple):
    conversation: Conversation
    prompt: Prompt
    adjustments: list[Adjustment]  # one, if anything was dropped


class Truncator:
    """For one request."""

    def __init__(
        self, renderer: Renderer, variables: dict[str, Any], limit: int, tenant: str
    ) -> None:
        self._renderer = renderer
        self._variables = variables
        self._limit = limit
        self._tenant = tenant

    def fit(self, conversation: Conversation, max_tokens: int | None) -> Fitted:
        """Drops the fewest steps that leave room for the reply. If none does, it keeps only what
        must stay, and the reply gets the room that there is.
        """
        messages, limit = conversation.messages, self._limit
        if sum(map(_characters, messages)) <= CHARACTERS_PER_TOKEN * limit:
            # The spare room is less than the context, so no later estimate asks for more than this.
            whole = self._prompt_within(conversation, limit - reply_room(max_tokens, limit))
            if whole:
                return Fitted(conversation, whole, [])

        sizes = estimate_sizes(conversation, self._renderer, self._variables, self._tenant)
        steps = find_steps(messages, sizes, limit)
        budget = limit - reply_room(max_tokens, steps.spare)
        prompts: dict[int, Prompt | None] = {}

        def from_round(first: Round) -> Conversation:
            return replace(conversation, messages=kept_messages(messages, first))

        def fits(step: int) -> bool:
            prompts[step] = self._prompt_within(from_round(steps.firsts[step]), budget)
            return prompts[step] is not None

        step = _first_that_fits(len(steps.firsts), fits)
        prompt = prompts.get(step)
        first = steps.firsts[step] if prompt else steps.newest
        kept = from_round(first)
        try:
            prompt = prompt or self._prompt(kept)
        except TooLongError as error:
            raise _still_too_long(error, messages, first, sizes) from None
        return Fitted(kept, prompt, _dropped(messages, first, sizes, limit))

    def _prompt(self, conversation: Conversation) -> Prompt:
        conversation.check_length()
        return self._renderer.prompt(conversation, self._variables, self._limit, self._tenant)

    def _prompt_within(self, conversation: Conversation, budget: int) -> Prompt | None:
        if len(conversation.messages) > limits.MESSAGES:
            return None
        try:
            prompt = self._prompt(conversation)
        except (TooLongError, UnbrokenError):
            return None
        return prompt if len(prompt.tokens) <= budget else None


def reply_room(max_tokens: int | None, spare: int) -> int:
    """Clients often ask for more tokens than the context has, so the history keeps half."""
    if max_tokens is None:
        return min(USUAL_REPLY_TOKENS, spare // 4)
    return min(max_tokens, spare // 2)


def _first_that_fits(count: int, fits: Callable[[int], bool]) -> int:
    """The first step from which the history fits, or `count`. The search starts from the newest
    and doubles its reach, so it renders a few contexts' worth however long the history is.
    """
    fitting, reach = count, 1
    while fitting > 0:
        step = max(count - reach, 0)
        if not fits(step):
            return bisect_left(range(count), True, step + 1, fitting, key=fits)
        fitting, reach = step, 2 * reach
    return 0


def _characters(message: Message) -> int:
    checkpoint()
    arguments = sum(len(call.arguments) for call in message.calls)
    return len(message.content) + len(message.reasoning) + arguments


def _dropped(messages: list[Message], first: Round, sizes: Sizes, limit: int) -> list[Adjustment]:
    gone = dropped_places(messages, first)
    if not gone:
        return []
    tokens = sum(sizes.messages[i] for i in gone)
    reason = (
        f"Dropped {len(gone)} of {len(messages)} messages (about {tokens} tokens) from the oldest "
        f"rounds, to fit the context of {limit} tokens."
    )
    return [Adjustment("truncation", "input", reason)]


def _still_too_long(
    error: TooLongError, messages: list[Message], newest: Round, sizes: Sizes
) -> ApiError:
    """It begins with the usual words, by which clients recognise an overflow."""
    instructions, task, latest = sizes.opening, 0, 0
    pinned = newest.pinned
    for index, (message, size) in enumerate(zip(messages, sizes.messages, strict=True)):
        checkpoint()
        if message.role == "system":
            instructions += size
        elif index in pinned or (index >= newest.start and message.role == "user"):
            task += size
        elif index >= newest.start:
            latest += size
    cause = (
        f"`truncation` cannot drop the instructions and tools (about {instructions} tokens), "
        f"the task (about {task}) or the newest round (about {latest})."
    )
    return ApiError(f"{error.detail} {cause}", "input", code=error.code)
