"""Where each marker leads from each phase: the one table that parser and grammar both follow."""

from enum import Enum, auto
from functools import cache

from parsers.markers import tags
from parsers.shapes import Envelope, Format, Frame


class Phase(Enum):
    CONTENT = auto()
    THINKING = auto()
    HEADER = auto()
    CALL = auto()


# A frame with no bodies is one that we can only pass over.
Target = Phase | Frame


@cache
def transitions(format: Format, calls: bool) -> dict[Phase, dict[str, Target]]:
    """A marker that leads back to its own phase is dropped. Without `calls`, frames are text."""
    thinking, messages = format.thinking, format.messages
    routed = bool(messages and messages.routing)
    frames = format.frames if calls and not routed else ()
    openers: dict[str, Target] = {frame.opener: frame for frame in frames if frame.opener}
    shared: dict[str, Target] = {}
    if thinking and not routed:
        shared |= dict.fromkeys((thinking.closer, *thinking.ended_by), Phase.CONTENT)
        shared[thinking.opener] = Phase.THINKING
    if messages:
        shared |= dict.fromkeys(messages.ends, Phase.CONTENT)
        shared |= dict.fromkeys(messages.starts, Phase.HEADER)
        if not routed:
            shared[messages.unsupported] = Frame(messages.unsupported, ())
            # Here an opener also ends a header, so it cannot just be text.
            shared |= {frame.opener: Phase.CONTENT for frame in format.frames} | openers

    strays = [frame.closer for frame in frames] + [t for t in tags(frames) if t[1] in "|｜"]
    content = _stay(Phase.CONTENT, *format.dropped, *format.stops, *strays) | shared | openers
    for frame in frames:
        if not frame.opener and not frame.only_first:
            content |= dict.fromkeys(bare_starts(frame), frame)
    thought = _stay(Phase.THINKING, *format.dropped) | shared
    if thinking and thinking.ended_by_call:
        thought |= openers
    header = shared
    if messages and messages.routing:
        header = _stay(Phase.CONTENT, messages.routing.end, *messages.ends)
    return {Phase.CONTENT: content, Phase.THINKING: thought, Phase.HEADER: header}


def bare_starts(frame: Frame) -> tuple[str, ...]:
    """The characters with which a frame that has no opener may begin."""
    braces = isinstance(frame.bodies[0], Envelope) and not frame.only_first
    return ("[",) * frame.listed + ("{",) * braces


def starting_phase(format: Format, prompt: str, continued: bool) -> Phase:
    """One template can open a thought, close it or leave it to the model, so the prompt decides."""
    if format.thinking and prompt.rstrip().endswith(format.thinking.opener.strip()):
        return Phase.THINKING
    return Phase.HEADER if format.messages and not continued else Phase.CONTENT


def _stay(phase: Phase, *markers: str) -> dict[str, Target]:
    return dict.fromkeys(filter(None, markers), phase)
