"""What the HTTP process and the engine process say to each other. No torch here."""

import pickle
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from logits.settings import Intervention, Mode, Reins, Sampling
from parsers.events import Event
from parsers.schemas import Schema
from parsers.shapes import Format
from parsers.transitions import Phase
from runtime.options import ModelOptions
from runtime.report import Report, describe_size

__all__ = ["Intervention", "Mode", "ModelOptions", "Reins", "Report", "Sampling", "describe_size"]

LENGTH = struct.Struct("!I")


def frame(message: object) -> bytes:
    """Pickled, because both ends are ours and the socket between them has no address."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


@dataclass(frozen=True)
class TierOptions:
    """Where prefixes are kept besides the device. Sizes are in bytes."""

    host_memory: int | None = None  # None leaves it to the engine
    folder: Path | None = None
    folder_size: int = 0


@dataclass(frozen=True)
class Load:
    options: ModelOptions
    drafting: bool = True
    json_logs: bool = False
    tiers: TierOptions = TierOptions()


@dataclass(frozen=True)
class Check:
    """In place of `Load`. The answer is a `Report` or a `Refusal`."""

    options: ModelOptions


@dataclass(frozen=True)
class Fetch:
    """The engine can serve this model, and waits for these of its files. It gets the same message
    back once they are there.
    """

    names: list[str]


@dataclass(frozen=True)
class Language:
    """Follows `Load`, so that the weights are read while the tokenizer is."""

    tokenizer: str  # as tokenizer.json
    ends: frozenset[int]
    format: Format
    turn_ends: frozenset[int] = frozenset()  # They open another turn, so they end a chat reply.


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    sampling: Sampling
    phase: Phase | None = None  # where the prompt leaves the parser; None for plain completion
    tools: Mapping[str, Schema] = field(default_factory=dict)
    grammar: str | None = None
    must_call: bool = False
    structured: bool = False  # the content has a grammar
    stops: tuple[str, ...] = ()
    reins: Reins = field(default_factory=Reins)
    logprobs: int | None = None  # how many alternatives to report for each token
    score_prompt: bool = False
    tenant: str = ""  # cached pages and drafts are shared only within one
    owner: str = ""  # which API key, for its share of the engine
    choice: int = 0  # its index among one HTTP request's sequences, whose ids are consecutive
    prediction: list[int] = field(default_factory=list)
    history_length: int = 0  # how much of the prompt the next turn will repeat for certain


@dataclass(frozen=True)
class Submission:
    """The sequences of one HTTP request, which have one grammar. What they share is sent once."""

    requests: list[Request]


@dataclass(frozen=True)
class Abort:
    id: int


@dataclass(frozen=True)
class Progress:
    stage: str
    share: float | None = None


@dataclass(frozen=True)
class Ready:
    device: str
    dtype: str
    int8_cache: bool
    format: str  # of the weights
    vocab_size: int
    max_length: int
    cache_tokens: int
    page_size: int
    path: str  # "tuned", "stock" or "plain"
    graphs: bool
    uncut_length: int  # what `max_length` would be with enough memory
    state_slots: int  # 0 if the model has no recurrent state
    most_running: int
    tiers: TierOptions  # as they were opened


@dataclass(frozen=True)
class Refusal:
    """The model cannot be served."""

    reason: str


class Logprob(NamedTuple):
    token: bytes
    logprob: float
    best: list[tuple[bytes, float]]


class Finish(NamedTuple):
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None  # the stop string, if one ended it
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    interventions: list[Intervention]


class Failure(NamedTuple):
    message: str
    status: int = 500  # as in HTTP


class Update(NamedTuple):
    """News of one request. The first, an empty one, says that it is accepted."""

    id: int
    events: list[Event]
    logprobs: list[Logprob]
    tokens: int = 0  # how many were generated since the last update
    end: Finish | Failure | None = None


class Stats(NamedTuple):
    waiting: int = 0
    running: Mapping[str, int] = {}  # by API key
    used_tokens: int = 0
    preemptions: int = 0  # these three count from the start
    drafted: int = 0
    drafts_accepted: int = 0
    prefill_tokens: int = 0  # of the prompts that are being computed now
    prefill_computed: int = 0
    loaded_tokens: int = 0  # from host memory or disk, since the start


class Step(NamedTuple):
    updates: list[Update]
    stats: Stats
