"""How much memory the KV cache gets."""

import math

from runtime.batch import PAGE_SIZE
from runtime.errors import LoadError
from runtime.options import ModelOptions

WORKING_MEMORY = 256 << 20
SHORTEST_CONTEXT = 1024  # below this, an automatic choice would be of no use to anyone


def check_length(options: ModelOptions, longest: int) -> None:
    if options.max_model_len and options.max_model_len > longest:
        raise LoadError(f"This model reads {longest} tokens at most. Lower --max-model-len.")


def plan_cache(
    options: ModelOptions, longest: int, page_bytes: int, free: int, needed: int, share: float
) -> tuple[int, int]:
    """The number of pages, and the longest sequence to serve with them.

    Of `free` bytes, the model still needs `needed`. By default the cache gets `share` of the rest.
    """
    wanted = options.max_model_len
    least = math.ceil((wanted or min(longest, SHORTEST_CONTEXT)) / PAGE_SIZE) * page_bytes
    spare = free - needed - WORKING_MEMORY
    budget = options.kv_cache_memory or max(least, int(spare * share))
    if budget > spare:
        remedy = "Lower --kv-cache-memory" if options.kv_cache_memory else "Lower --max-model-len"
        remedy = remedy if spare > 0 else "Choose a smaller model or --quantize int8"
        raise LoadError(
            f"Not enough memory: {_size(free)} is free, but the model needs "
            f"{_size(needed + WORKING_MEMORY)} and the KV cache {_size(budget)}. "
            f"{remedy}, or free some memory."
        )
    pages = budget // page_bytes
    if pages * PAGE_SIZE < (wanted or 1):
        raise LoadError(
            f"A KV cache of {_size(budget)} holds only {pages * PAGE_SIZE} tokens. "
            f"Raise --kv-cache-memory to {_size(least)}, or lower --max-model-len."
        )
    return pages, wanted or min(longest, pages * PAGE_SIZE)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{math.ceil(count / 2**20)} MiB"
