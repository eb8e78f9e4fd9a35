"""The rules that steer one reply: which markers are guarded, and when a thought must end."""

import math
from collections import deque
from collections.abc import Sequence

from logits.cycles import CycleWatch
from logits.guards import Guard, Guards, call_openers, call_phases
from logits.settings import Intervention, Mode, Reins, Sampling
from parsers.transitions import Phase
from parsers.vocabulary import Vocabulary

MOST_ANSWER_ROOM = 1024


class Steering:
    def __init__(
        self, vocabulary: Vocabulary, reins: Reins, sampling: Sampling, tools: Sequence[str]
    ) -> None:
        self.guards = Guards(vocabulary)
        self.interventions: dict[str, Intervention] = {}  # by kind
        self.forced: deque[int] = deque()  # tokens that come next, whatever is sampled
        self.owes_answer = False  # the model tried to stop in mid-thought
        self._vocabulary = vocabulary
        self._reins = reins
        self._sampling = sampling
        self._tools = tools
        self._enforced = reins.mode is Mode.ENFORCE
        self._thought_length = 0
        self._cycles = CycleWatch()
        self._period: int | None = None
        self._closer: list[int] = []
        self._add_guards()

    def report(self, kind: str, reason: str) -> None:
        self.interventions.setdefault(kind, Intervention(kind, reason, self._enforced))

    def note_thought(self, token: int) -> None:
        self._thought_length += 1
        if self._reins.mode is not Mode.OFF:
            self._period = self._period or self._cycles.add(token)

    def check_thought(self, written: list[int], sampled: int) -> None:
        """Called in mid-thought. If the thought must end here, its closer becomes `forced`."""
        if (
            self._reins.mode is Mode.OFF
            or self.forced
            or not (due := self._due(len(written), sampled))
        ):
            return
        closer = self._closer
        begun = max(n for n in range(len(closer)) if not n or written[-n:] == closer[:n])
        if sampled != closer[begun]:  # else the model is closing it anyway
            self.report(*due)
        if self._enforced:
            self.forced += closer[begun:]
            self.owes_answer = due[0] == "eos_in_thought"
            self._forbid_thinking()

    def _due(self, position: int, sampled: int) -> tuple[str, str] | None:
        budget, limit = self._reins.thinking_budget, self._sampling.max_tokens
        room = min(limit // 4, MOST_ANSWER_ROOM)
        if sampled in self._vocabulary.ends and not self._sampling.ignore_eos:
            return "eos_in_thought", "The model ended its turn before it had answered."
        if budget is not None and self._thought_length >= budget:
            return "thinking_budget", f"The thought used its budget of {budget} tokens."
        if room and position + len(self._closer) >= limit - room:
            return "answer_room", f"The last {room} of {limit} tokens are kept for an answer."
        if self._period:
            return "thought_cycle", f"The thought repeats every {self._period} tokens."
        return None

    def _add_guards(self) -> None:
        format, reins = self._vocabulary.format, self._reins
        phases = call_phases(format)
        if reins.forbidden_tools:
            self.guards.add(Guard(call_openers(format, reins.forbidden_tools), phases, -math.inf))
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
        closer = thinking.closer
        if format.messages and format.messages.routing:
            closer = format.messages.between
        elif not thinking.ended_by_call:
            report = "call_in_thought", "The model tried to open a call in mid-thought."
            self.guards.add(Guard(openers, (Phase.THINKING,), -math.inf, self._enforced, report))
        self._closer = self._vocabulary.encode(closer)

    def _forbid_thinking(self) -> None:
        """A thought that was closed for the model is not opened again."""
        format = self._vocabulary.format
        if format.messages and (routing := format.messages.routing):
            self.guards.add(Guard((routing.thought,), (Phase.HEADER,), -math.inf))
        elif format.thinking:
            phases = Phase.CONTENT, Phase.HEADER
            self.guards.add(Guard((format.thinking.opener,), phases, -math.inf))
