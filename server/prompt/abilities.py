"""Which conversations a template renders faithfully. `History` rewrites those that it does not."""

import json
from dataclasses import dataclass
from typing import Any

from parsers.derivation.recognition import parse_turn, read_calls
from parsers.derivation.specimens import (
    ANSWER,
    KEYS,
    NAMES,
    NEXT_USER,
    RESULT,
    STRINGS,
    SYSTEM,
    TYPED,
    USER,
    VALUES,
    after,
    before,
    between,
    units,
)
from parsers.events import fold
from parsers.shapes import Format
from server.prompt.probes import DESCRIPTION, NEXT_TURN, SYSTEM_TURN, USER_TURN, Probes
from server.prompt.template import Turn

_AWKWARD_STRINGS = STRINGS | {KEYS[0]: f" {VALUES[0]} '\"\\n\n "}
_AWKWARD_TYPES = TYPED | {"key_d": None, "key_e": [True, 1.5]}


@dataclass(frozen=True)
class Abilities:
    """The defaults ask the least of a template: a user and an assistant who take turns."""

    shows_tools: bool = False
    shows_system: bool = False
    shows_late_system: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    shows_preamble: bool = True  # the words before a turn's calls, in that place
    keeps_spacing: bool = False  # of arguments that are given as JSON text
    keeps_strings: bool = True  # that hold quotes, backslashes or outer whitespace
    keeps_types: bool = True  # of arguments that are not strings
    takes_parallel_calls: bool = True
    takes_user_runs: bool = False
    takes_assistant_runs: bool = False
    takes_empty_answer: bool = False
    starts_without_user: bool = False
    ends_without_user: bool = False  # It opens a new turn after an assistant's.


def find_abilities(probes: Probes, format: Format) -> Abilities:
    trial = _Trial(probes, format)
    user, system, answer, later = USER_TURN, SYSTEM_TURN, probes.answer(), NEXT_TURN
    _, call, result = probes.round()
    # A template that prints whatever role it is given was not trained on this one.
    knows_results = "tool" in probes.template.source
    results_stand_alone = knows_results and trial.shows([user, answer, result], ANSWER, RESULT)
    shows_calls = bool(probes.call()) and (trial.repeats_calls() or not results_stand_alone)
    shows_results = results_stand_alone
    if shows_calls:
        shows_results = knows_results and trial.shows([user, call, result], RESULT)
    # Where the template would spoil a call, ours goes in the content, if its results can follow.
    may_rewrite = results_stand_alone and trial.keeps(STRINGS)
    first_turns = [system, answer, later], [system, call, result], [system]
    return Abilities(
        shows_tools=DESCRIPTION in probes.render([user]),
        # Mistral Nemo's drops the system prompt unless the last message is the user's.
        shows_system=trial.shows([system, user], SYSTEM)
        and trial.shows([system, user, answer], SYSTEM),
        shows_late_system=trial.shows([user, answer, system, later], ANSWER, SYSTEM, NEXT_USER)
        and trial.opens([user, system], USER, SYSTEM),
        shows_calls=shows_calls,
        shows_results=shows_results,
        shows_preamble=not shows_calls or trial.shows_preamble(),
        keeps_spacing=trial.keeps_spacing(),
        keeps_strings=not may_rewrite or trial.keeps(_AWKWARD_STRINGS),
        keeps_types=not may_rewrite or trial.keeps(_AWKWARD_TYPES),
        takes_parallel_calls=not shows_calls or NAMES[1] in probes.call(calls=2),
        takes_user_runs=trial.shows([user, later], USER, NEXT_USER),
        takes_assistant_runs=trial.heads_answer(
            [user, probes.answer(RESULT), answer, later], RESULT
        ),
        takes_empty_answer=trial.takes_empty_answer(),
        starts_without_user=trial.heads_answer(first_turns[0], SYSTEM)
        and (not shows_calls or trial.shows(first_turns[1], SYSTEM, VALUES[0], RESULT))
        and trial.opens(first_turns[2], SYSTEM),
        ends_without_user=trial.opens([user, answer], USER, ANSWER),
    )


class _Trial:
    def __init__(self, probes: Probes, format: Format) -> None:
        self._probes = probes
        self._format = format
        self._specimens = probes.specimens

    def shows(self, turns: list[Turn], *words: str) -> bool:
        """Whether these words are rendered, in this order."""
        text = self._probes.render(turns)
        for word in words:
            if word not in text:
                return False
            text = after(text, word)
        return True

    def opens(self, turns: list[Turn], *words: str) -> bool:
        """As `shows`, and the prompt ends as it does after a user's turn."""
        ending = after(self._probes.render(turns), words[-1])
        return self.shows(turns, *words) and _last_unit(ending) == _last_unit(
            self._specimens.prompt
        )

    def heads_answer(self, turns: list[Turn], earlier: str) -> bool:
        """Whether the answer that follows `earlier` gets the header that it gets after a user."""
        header = between(self._probes.render(turns), earlier, ANSWER)
        usual = before(self._specimens.answer, ANSWER)
        return self.shows(turns, earlier, ANSWER, NEXT_USER) and _last_unit(header) == _last_unit(
            usual
        )

    def keeps(self, arguments: dict[str, Any]) -> bool:
        return bool(
            read_calls(self._format, self._specimens, self._probes.call(arguments), arguments)
        )

    def keeps_spacing(self) -> bool:
        tight = json.dumps(STRINGS, separators=(",", ":"))
        usual = self._specimens.call
        return json.dumps(STRINGS) in usual and (
            self._probes.call(tight) == usual.replace(json.dumps(STRINGS), tight)
        )

    def repeats_calls(self) -> bool:
        """DeepSeek R1's template opens the frame of its first call, and of no later one."""
        _, *first = self._probes.round()
        text = self._probes.render([USER_TURN, *first, self._probes.answer(), NEXT_TURN, *first])
        return not text or self._format.frames[0].opener in after(text, NEXT_USER)

    def shows_preamble(self) -> bool:
        plain = self._probes.round_with_preamble()
        for turns in (plain, self._probes.thoughtful(plain)):
            if not self.shows(turns, ANSWER, VALUES[0]):
                return False
            turn = between(self._probes.render(turns), USER, VALUES[0])
            if ANSWER in fold(parse_turn(self._format, self._specimens, turn, {})).reasoning:
                return False
        return True

    def takes_empty_answer(self) -> bool:
        """Some templates take an assistant's turn with no content for one with calls."""
        text = self._probes.render([USER_TURN, self._probes.answer(""), NEXT_TURN])
        opener = self._format.frames[0].opener
        return NEXT_USER in text and not (opener and opener in between(text, USER, NEXT_USER))


def _last_unit(text: str) -> list[str]:
    return units(text.strip())[-1:]
