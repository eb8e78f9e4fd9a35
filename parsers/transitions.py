"""Where each marker leads from each phase: the one table that parser and grammar both follow."""

from enum import Enum, auto
from functools import cache

from parsers.markers import SEAL, tags
from parsers.shapes import Envelope, Format, Frame, Named, first_literal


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

    # A closer that is no tag, such as a bracket, may stand in any answer.
    strays = [frame.closer for frame in frames if tags(frame.closer) or SEAL.search(frame.closer)]
    strays += [tag for tag in tags(frames) if tag[1] in "|｜"]
    content = _stay(Phase.CONTENT, *format.dropped, *format.stops, *strays) | shared | openers
    if thinking and not messages:  # See `thought_openings`.
        del content[thinking.opener], content[thinking.closer]
    for frame in bare_frames(format) if frames else ():
        content |= dict.fromkeys(bare_starts(frame), frame)
    thought = _stay(Phase.THINKING, *format.dropped) | shared
    if thinking and thinking.ended_by_call:
        thought |= openers
    header = shared
    if messages and messages.routing:
        header = _stay(Phase.CONTENT, messages.routing.end, *messages.ends)
    return {Phase.CONTENT: content, Phase.THINKING: thought, Phase.HEADER: header}


def thought_openings(format: Format) -> dict[str, Phase]:
    """These count only at the start of a reply or straight after a call. In an answer they are
    text, since a model that writes about thinking quotes them with the same tokens.
    """
    if not format.thinking or format.messages:
        return {}
    return {format.thinking.opener: Phase.THINKING, format.thinking.closer: Phase.CONTENT}


@cache
def bare_frames(format: Format) -> tuple[Frame, ...]:
    """The frames that may begin anywhere in an answer, with no opener.

    Models sometimes leave an opener out. Where the call has a marker of its own, it still counts.
    """
    frames = []
    for frame in format.frames:
        body = frame.bodies[0]
        if not frame.opener and not frame.only_first:
            frames.append(frame)
        elif isinstance(body, Named) and frame.opener and not frame.listed:
            marker = first_literal(body.head)
            if marker and not marker[0].isalnum():
                frames.append(Frame("", (body,), frame.closer))
    return tuple({bare_starts(frame): frame for frame in reversed(frames)}.values())


def bare_starts(frame: Frame) -> tuple[str, ...]:
    """The texts with which a frame that has no opener may begin."""
    body = frame.bodies[0]
    if isinstance(body, Named) and not frame.listed:
        return (first_literal(body.head),)
    starts = ["["] if frame.listed else []
    if isinstance(body, Envelope) and not frame.only_first:
        starts.append("{")
    return tuple(starts)


def starting_phase(format: Format, prompt: str, continued: bool) -> Phase:
    """One template can open a thought, close it or leave it to the model, so the prompt decides."""
    if format.thinking and prompt.rstrip().endswith(format.thinking.opener.strip()):
        return Phase.THINKING
    return Phase.HEADER if format.messages and not continued else Phase.CONTENT


def _stay(phase: Phase, *markers: str) -> dict[str, Target]:
    return dict.fromkeys(filter(None, markers), phase)
