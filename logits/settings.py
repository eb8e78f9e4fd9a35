"""What a request asks of its tokens. No torch here: the HTTP process imports this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

NO_TOKEN = -1  # what is sampled from a row that holds NaN, or nothing finite


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # no limit
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1


class Mode(StrEnum):
    OFF = "off"
    OBSERVE = "observe"
    ENFORCE = "enforce"


@dataclass(frozen=True)
class Reins:
    """How a reply is steered."""

    mode: Mode = Mode.OFF
    thinking_budget: int | None = None
    loop: str | None = None  # why the history looks like a tool loop
    loop_bias: float = 12.0
    forbidden_tools: tuple[str, ...] = ()  # under tool_choice "none", whatever the mode
    in_chat: bool = False  # No other speaker's turn may open, whatever the mode.


class Intervention(NamedTuple):
    kind: str
    reason: str
    enforced: bool
