"""The rules that steer one reply: which markers are guarded, and when a thought must end."""

import math
from collections import deque
from collections.abc import Sequence

from logits.closing import Closing
from logits.cycles import CycleWatch
from logits.guards import Guard, Guards, call_openers, call_phases
from logits.settings import Intervention, Mode, Reins, Sampling
from parsers.transitions import Phase
from parsers.vocabulary import Vocabulary

MOST_ANSWER_ROOM = 1024
LONGEST_SENTENCE = 64  # tokens that may be dropped to close a thought at a sentence's end
USUAL_BLANK_RUN = 3  # tokens: a newline, an indent and a space
SPARE_BLANKS = 8  # tokens of whitespace past those, in all, in a structured answer after a cut


class Steering:
    def __init__(
        self,
        vocabulary: Vocabulary,
        reins: Reins,
        sampling: Sampling,
        tools: Sequence[str],
        structured: bool = False,
    ) -> None:
        self.guards = Guards(vocabulary)
        self.interventions: dict[str, Intervention] = {}  # by kind
        self.forced: deque[int] = deque()  # tokens that come next, whatever is sampled
        self.rewind: int | None = None  # how many tokens to keep before the forced ones
        self.owes_answer = False  # its thought was closed for it, and no answer has begun
        self._vocabulary = vocabulary
        self._reins = reins
        self._sampling = sampling
        self._tools = tools
        self._enforced = reins.mode is Mode.ENFORCE
        self._thought_length = 0
        self._cycles = CycleWatch()
        self._period: int | None = None
        self._structured = structured
        self._closed = False  # by force
        self._blank_run, self._spare_blanks = 0, SPARE_BLANKS
        is_watched = vocabulary.format.thinking and reins.mode is not Mode.OFF
        self._closing = Closing(vocabulary) if is_watched else None
        self._budget = math.inf if reins.thinking_budget is None else reins.thinking_budget
        self._room = min(sampling.max_tokens // 4, MOST_ANSWER_ROOM)
        self._last_position = math.inf  # at which a thought must begin to close
        if self._closing and self._room:
            self._last_position = sampling.max_tokens - self._room - self._closing.length
        self._add_guards()

    def report(self, kind: str, reason: str) -> None:
        self.interventions.setdefault(kind, Intervention(kind, reason, self._enforced))

    def note_thought(self, token: int) -> None:
        self._thought_length += 1
        if self._reins.mode is not Mode.OFF:
            self._period = self._period or self._cycles.add(token)

    def note_answer(self, token: int) -> None:
        if self._closed and self._structured:
            self._blank_run = self._blank_run + 1 if self._vocabulary.bytes[token].isspace() else 0
            self._spare_blanks -= self._blank_run > USUAL_BLANK_RUN

    @property
    def bars_blanks(self) -> bool:
        """A model whose thought was cut wants to go on in words. Under a grammar that bars them,
        whitespace is the likeliest thing left, and it would use up the room kept for the answer.
        """
        return self._spare_blanks <= 0 and self._blank_run >= USUAL_BLANK_RUN

    def cleared(self, tokens: list[int], read: int) -> int:
        """Called in mid-thought. Returns how many tokens the parser may see.

        Near a limit the sentence under way is held back, so that it can be dropped if it does not
        fit. A thought that ends within its limit is thus never changed.
        """
        closing = self._closing
        if not closing or not self._enforced or self._closed or len(tokens) == read:
            return len(tokens)
        length = self._thought_length + len(tokens) - read
        left = min(self._budget - length, self._last_position - len(tokens))
        if left > min(LONGEST_SENTENCE, length) or closing.may_be_closing(tokens):
            return len(tokens)
        if (end := closing.last_sentence_end(tokens, read)) is not None:
            return end
        return len(tokens) - closing.may_end_sentence(tokens[-1])

    def check_thought(self, written: list[int], read: int, sampled: int) -> None:
        """Called in mid-thought. If the thought must end, what closes it becomes `forced`."""
        closing = self._closing
        if not closing or self.forced or not (due := self._due(len(written), read, sampled)):
            return
        tokens = closing.own_rest(written, sampled)
        if tokens is None:
            self.report(*due)
        if not self._enforced:
            return
        if tokens is None:
            is_cut = due[0] in ("thinking_budget", "answer_room")
            self.rewind = closing.last_sentence_end([*written, sampled], read) if is_cut else None
            if self.rewind is None or self.rewind == len(written):
                self.rewind, tokens = None, closing.here(written)
            else:
                tokens = closing.in_place_of(written[self.rewind])
            self.owes_answer = self._closed = True
            self._forbid_thinking()
        self.forced += tokens

    def _due(self, position: int, read: int, sampled: int) -> tuple[str, str] | None:
        if sampled in self._vocabulary.ends and not self._sampling.ignore_eos:
            return "eos_in_thought", "The model ended its turn before it had answered."
        if self._thought_length + position - read >= self._budget:
            return "thinking_budget", f"The thought used its budget of {self._budget} tokens."
        if position >= self._last_position:
            limit = self._sampling.max_tokens
            return "answer_room", f"The last {self._room} of {limit} tokens are kept for an answer."
        if self._period:
            return "thought_cycle", f"The thought repeats every {self._period} tokens."
        return None

    def _add_guards(self) -> None:
        format, reins = self._vocabulary.format, self._reins
        phases = call_phases(format)
        if reins.forbidden_tools:
            self.guards.add(Guard(call_openers(format, reins.forbidden_tools), phases, -math.inf))
        if reins.in_chat:
            self.guards.add(
                Guard(format.other_speakers, (Phase.CONTENT, Phase.THINKING), -math.inf)
            )
        if reins.mode is Mode.OFF:
            return
        openers = call_openers(format, self._tools)
        if reins.loop:
            self.guards.add(Guard(openers, phases, -reins.loop_bias, self._enforced))
            reason = reins.loop if openers else f"{reins.loop} This format has no opener to lower."
            enforced = self._enforced and bool(openers)
            self.interventions["tool_loop"] = Intervention("tool_loop", reason, enforced)
        if not (thinking := format.thinking):
            return
        is_routed = format.messages and format.messages.routing
        if not is_routed and not thinking.ended_by_call:
            report = "call_in_thought", "The model tried to open a call in mid-thought."
            masked = call_openers(format, ())  # A thought may well spell out a call in words.
            self.guards.add(Guard(masked, (Phase.THINKING,), -math.inf, self._enforced, report))

    def _forbid_thinking(self) -> None:
        """A thought that was closed for the model is not opened again."""
        format = self._vocabulary.format
        if format.messages and (routing := format.messages.routing):
            self.guards.add(Guard((routing.thought,), (Phase.HEADER,), -math.inf))
        elif format.thinking:
            phases = Phase.CONTENT, Phase.HEADER
            self.guards.add(Guard((format.thinking.opener,), phases, -math.inf))
