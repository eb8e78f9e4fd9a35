"""What `reins check` tells a user. It needs no torch, so both processes can import it."""

import math
from typing import NamedTuple


class Report(NamedTuple):
    """Whether and how a model would run here."""

    tuned: bool
    why_not_tuned: str | None
    format: str
    device: str
    dtype: str
    kv_cache_dtype: str
    quantize: str | None
    weight_bytes: int
    token_bytes: int  # of the KV cache, on average over a sequence of `sized_for` tokens
    sized_for: int
    window_bytes: int  # the part of that sequence's cache that its sliding windows hold
    state_bytes: int  # of one sequence's recurrent state
    free_bytes: int
    model_context: int
    context: int  # what fits, or 0
    problem: str | None  # why it would not run


def describe_size(count: int) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    return (
        f"{math.ceil(count / 2**20)} MiB" if count >= 2**20 else f"{math.ceil(count / 2**10)} KiB"
    )
