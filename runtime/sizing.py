"""Splits one memory budget between KV pages and the slots of recurrent states."""

from typing import NamedTuple

import torch

from runtime.errors import LoadError
from runtime.operations import Operations
from runtime.options import ModelOptions
from runtime.paging import Sliding
from runtime.report import describe_size
from runtime.resources import free_memory

# Of the memory left after the weights. A CPU's is shared with everything else on the machine.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.9}
SLOTS_FOR_EACH_SEQUENCE = 4  # its own, and snapshots of its last turns
WORKING_MEMORY = 256 << 20
SHORTEST_CONTEXT = 1024  # below this, an automatic choice would be of no use to anyone
FEWEST_SLOTS = 2  # a running sequence and a snapshot


class Units(NamedTuple):
    page_bytes: int
    slot_bytes: int  # 0 if the model has no recurrent state
    most_slots: int
    sliding: Sliding = Sliding()

    def bytes_to_run(self, tokens: int) -> int:
        return self.sliding.pages_to_run(tokens) * self.page_bytes


class CachePlan(NamedTuple):
    pages: int
    slots: int
    max_length: int  # of a sequence


def check_length(options: ModelOptions, longest: int) -> None:
    if options.max_model_len and options.max_model_len > longest:
        raise LoadError(f"This model reads {longest} tokens at most. Lower --max-model-len.")


def cache_units(ops: Operations, slot_bytes: int, sequences: int) -> Units:
    most_slots = SLOTS_FOR_EACH_SEQUENCE * sequences
    return Units(max(ops.page_bytes, 1), slot_bytes, most_slots, ops.layout.sliding)


def plan_on(
    device: torch.device, options: ModelOptions, longest: int, units: Units, needed: int
) -> CachePlan:
    free, share = free_memory(device), CACHE_SHARE[device.type]
    return plan_cache(options, longest, units, free, needed, share)


def plan_cache(
    options: ModelOptions, longest: int, units: Units, free: int, needed: int, share: float
) -> CachePlan:
    """Of `free` bytes, the model still needs `needed`. By default the cache gets `share` of the
    rest. Slots take up to half of that, but never what a stated context needs.
    """
    wanted, (page_bytes, slot_bytes, most_slots, sliding) = options.max_model_len, units
    least_pages = units.bytes_to_run(wanted or min(longest, SHORTEST_CONTEXT))
    least = least_pages + FEWEST_SLOTS * slot_bytes
    spare = free - needed - WORKING_MEMORY
    budget = options.kv_cache_memory or max(least, int(spare * share))
    if budget > spare:
        remedy = "Lower --kv-cache-memory" if options.kv_cache_memory else "Lower --max-model-len"
        remedy = remedy if spare > 0 else "Choose a smaller model or --quantize"
        raise LoadError(
            f"Not enough memory: {describe_size(free)} is free, but the model needs "
            f"{describe_size(needed + WORKING_MEMORY)} and the KV cache {describe_size(budget)}. "
            f"{remedy}, or free some memory."
        )
    slots = 0
    if slot_bytes:
        affordable = min(budget // 2, budget - least_pages) // slot_bytes
        slots = max(FEWEST_SLOTS, min(most_slots, affordable))
    pages = max(budget - slots * slot_bytes, 0) // page_bytes
    tokens = sliding.longest_within(pages)
    if tokens < (wanted or 1):
        raise LoadError(
            f"A KV cache of {describe_size(budget)} holds only {tokens} tokens. "
            f"Raise --kv-cache-memory to {describe_size(least)}, or lower --max-model-len."
        )
    return CachePlan(pages, slots, wanted or min(longest, tokens))
