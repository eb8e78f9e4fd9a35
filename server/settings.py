from dataclasses import dataclass

from scheduler.messages import Mode


@dataclass(frozen=True)
class Settings:
    """What the operator has chosen for the HTTP side."""

    names: tuple[str, ...]  # of the model; the first is the one that replies give
    api_keys: tuple[str, ...]
    allowed_origins: tuple[str, ...]
    loopback: bool
    steering: Mode
    loop_bias: float
    max_queue: int
    grace_seconds: float
    keep_alive_seconds: float
    json_logs: bool
