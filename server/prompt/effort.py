"""Turns a request's effort, and its wish to think or not, into the variables of one template."""

import re
from typing import Any

from parsers.derivation.specimens import USER, after, markers_in
from server.prompt.template import Template

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SWITCHES = ("enable_thinking", "thinking")
_EFFORT_NAME = re.compile(r"\b(?:reasoning|thinking)_(?:effort|strength)\b")
# For templates with a switch of their own: a sign of it in the source, and its two settings.
_OTHER_SWITCHES: tuple[tuple[str, dict[str, Any], dict[str, Any]], ...] = (
    ('thinking_mode == "disabled"', {"thinking_mode": "enabled"}, {"thinking_mode": "disabled"}),
    ("thinking_budget == 0", {}, {"thinking_budget": 0}),
    ("no_think'", {"reasoning_effort": "high"}, {"reasoning_effort": "no_think"}),
)
_HELLO = [{"role": "user", "content": USER}]


class Efforts:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._names = {"reasoning_effort", *_EFFORT_NAME.findall(template.source)}
        self._switched: dict[bool, dict[str, Any]] = {
            on: dict.fromkeys(SWITCHES, on) for on in (True, False)
        }
        for sign, on, off in _OTHER_SWITCHES:
            if sign in template.source:
                self._switched[True] |= on
                self._switched[False] |= off
        on_text, off_text = (
            template.attempt(_HELLO, None, self._switched[on]) for on in (True, False)
        )
        self._can_stop_thinking = on_text != off_text
        self._known_markers = {*markers_in(after(on_text, USER))}
        self._levels = [level for level in EFFORTS if self._takes(level)]
        self._takes_numbers = self._takes(0.5) and self._render(0.5) != self._render(0.25)
        named = [
            level for level in self._levels if re.search(f"['\"]{level}['\"]", template.source)
        ]
        unknown_level = self._render("PROBE_EFFORT")
        if "PROBE_EFFORT" in unknown_level:
            # It prints any word, as gpt-oss's does, and such models are trained on these three.
            self._levels, self._takes_numbers = ["low", "medium", "high"], False
        elif unknown_level and len(named) > 2:
            # It ignores the levels that it does not name.
            self._levels = named

    def variables(self, effort: str | float | None, thinking: bool | None) -> dict[str, Any]:
        """`thinking` overrules the effort, where the model can do as it says."""
        if thinking is None and effort is not None:
            thinking = effort != "none"
        if thinking is False and (self._can_stop_thinking or effort is None):
            effort = "none"
        if thinking is None:
            return {}
        level = None if effort is None else self._nearest(effort)
        if level is None or (effort == "none" != level and self._can_stop_thinking):
            return self._switched[thinking]
        named = dict.fromkeys(self._names, level)
        return self._switched[True] | named if thinking else named | self._switched[False]

    def _nearest(self, effort: str | float) -> str | float | None:
        if effort in self._levels or (not isinstance(effort, str) and self._takes_numbers):
            return effort
        last = len(EFFORTS) - 1
        wanted = EFFORTS.index(effort) if isinstance(effort, str) else effort * last
        levels = [level for level in reversed(self._levels) if level != "none"]  # Ties go up.
        return min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted), default=None)

    def _render(self, effort: str | float) -> str:
        variables = self._switched[effort != "none"] | dict.fromkeys(self._names, effort)
        return self._template.attempt(_HELLO, None, variables)

    def _takes(self, effort: str | float) -> bool:
        """A level that opens its thought with a marker of its own is left out: no parser has it."""
        text = self._render(effort)
        is_known = {*markers_in(after(text, USER))[-1:]} <= self._known_markers
        return bool(text) and (is_known or effort == "none")
