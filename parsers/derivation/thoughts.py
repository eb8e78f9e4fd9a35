"""Works out how a template opens and closes a thought."""

import re

from parsers.derivation.specimens import (
    ANSWER,
    NAMES,
    THOUGHT,
    Specimens,
    after,
    before,
    between,
    common_prefix,
    leading_space,
    markers_in,
    trailing_space,
)
from parsers.shapes import Thinking


def derive_thinking(specimens: Specimens) -> Thinking | None:
    return _from_history(specimens) or _from_prompts(specimens)


def _from_history(specimens: Specimens) -> Thinking | None:
    turns = specimens.thought_and_answer, specimens.thought_and_call
    if not (turn := next((turn for turn in turns if THOUGHT in turn), "")):
        return None
    lead, rest = before(turn, THOUGHT), after(turn, THOUGHT)
    closer = "".join(markers_in(before(before(rest, ANSWER), NAMES[0]))[:1])
    if not closer or not rest.lstrip().startswith(closer):
        return None
    if lead != before(specimens.answer, ANSWER) and markers_in(lead):
        opener = lead[lead.rindex(markers_in(lead)[-1]) :]
        # A word that follows the marker is part of it, with the newline that ends the word.
        opener = opener if re.search(r"\w\n$", opener) else opener.rstrip()
    elif not (opener := specimens.prompt.removeprefix(lead).strip()):
        return None
    # A prompt has opened the thought, and a turn with a call never closes it.
    ended_by_call = specimens.prompt.rstrip().endswith(opener) and (
        NAMES[0] in specimens.thought_and_call and closer not in specimens.thought_and_call
    )
    layout = leading_space(rest), leading_space(after(rest, closer))
    return Thinking(opener, closer, ended_by_call, layout=layout)


def _from_prompts(specimens: Specimens) -> Thinking | None:
    """Many templates keep no past thought, but open one in the prompt or write an empty one."""
    on, off = specimens.prompt, specimens.thoughtless_prompt
    headers = [common_prefix(prompt, before(specimens.answer, ANSWER)) for prompt in (on, off)]
    header = min(headers, key=len)
    for text in (off.removeprefix(header), off, on.removeprefix(header), on):
        *_, first, last = "", "", *markers_in(text)
        if first and _closes(last, first) and not after(text[text.rindex(first) :], last).strip():
            inside = between(text[text.rindex(first) :], first, last)
            return Thinking(first, last, layout=(inside[:1], trailing_space(text)))
    opener = on.removeprefix(header)
    if header and re.fullmatch(r"<[^<>/|]+>\s*", opener):
        closer = opener.strip().replace("<", "</")
        return Thinking(opener.strip(), closer, layout=(trailing_space(opener), ""))
    return None


def _closes(closer: str, opener: str) -> bool:
    return closer != opener and closer.replace("/", "", 1) == opener
