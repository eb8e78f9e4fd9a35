"""Tidies a reply's text as it streams: the blank lines around markers, and stop strings."""

from collections.abc import Sequence

from parsers.events import CallStart, Content, Event, Reasoning
from parsers.scanner import Markers
from parsers.shapes import Format


class Prose:
    """Templates put newlines back around reasoning and calls, so those are layout and not text.
    A reply with neither is left exactly as the model wrote it.
    """

    def __init__(self, format: Format, stops: Sequence[str], may_call: bool) -> None:
        self.stop: str | None = None  # the stop string that was found
        self._stops = Markers(stops)
        self._layout = "" if format.messages else "\n"
        self._may_call = may_call
        self._held = ""  # content that may be the start of a stop string
        self._blank = ""  # content that is shown only if more follows
        self._newlines = ""  # the same, for reasoning
        self._trim = ""  # what to remove from the start of the answer
        self._said = self._thought = self._called = False

    def tidy(
        self, events: list[Event], *, stoppable: bool = True, last: bool = False
    ) -> list[Event]:
        tidied: list[Event] = []
        for event in events:
            if self.stop is not None:
                break
            if isinstance(event, Content):
                tidied += self._content(event.text, stoppable, ended=False)
            elif isinstance(event, Reasoning):
                tidied += self._reasoning(event.text)
                self.after_marker()
            else:
                if isinstance(event, CallStart):
                    tidied += self._content("", stoppable=False, ended=True)
                    self._called = True
                    self.after_marker()
                tidied.append(event)
        if last and self.stop is None:
            tidied += self._content("", stoppable, ended=True)
        if (last or self.stop is not None) and self._blank and not self._called:
            tidied.append(Content(self._blank))
            self._blank = ""
        return tidied

    def _reasoning(self, text: str) -> list[Event]:
        text = self._newlines + text if self._thought else text.lstrip(self._layout)
        shown = text.rstrip(self._layout)
        self._newlines = text[len(shown) :]
        self._thought = self._thought or bool(shown)
        return [Reasoning(shown)] if shown else []

    def after_marker(self) -> None:
        """A thought or a call has begun, so blank lines before the answer are layout."""
        if not self._said:
            self._blank, self._trim = "", self._layout

    def _content(self, text: str, stoppable: bool, ended: bool) -> list[Event]:
        text = self._held + (text if self._said else text.lstrip(self._trim))
        end = len(text)
        if stoppable:
            end, self.stop = self._stops.find(text, 0, ended)
        text, self._held = text[:end], text[end:]
        shown = text.rstrip() if self._may_call or not (self._said or text.strip()) else text
        if not shown:
            self._blank += text
            return []
        shown, self._blank, self._said = self._blank + shown, text[len(shown) :], True
        return [Content(shown)]
