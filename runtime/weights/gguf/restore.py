"""Undoes the changes that converters make to the values, rows and columns of a tensor."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runtime.weights.gguf.pieces import DELTA_NETS
from runtime.weights.lazy import Lazy, Run

# These are model types. The converter reorders Nemotron's keys too, but it rotates none.
_PAIRS_NEIGHBOURS = (
    "llama",
    "mistral",
    "mixtral",
    "ministral3",
    "smollm3",
    "granite",
    "granitemoe",
    "granitemoehybrid",
)
_ADDS_ONE_TO_NORMS = ("gemma3_text", *DELTA_NETS)
_TILES_VALUE_HEADS = ("qwen3_5_text", "qwen3_5_moe_text")


def restore(stored: Lazy, stem: str, config: Any) -> Lazy:
    """The `stem` is a GGUF name with neither its layer nor its suffix, such as "attn_q"."""
    if stem in ("attn_q", "attn_k") and config.model_type in _PAIRS_NEIGHBOURS:
        # GGUF's rope pairs neighbouring dimensions, and the checkpoint's pairs a head's halves.
        pairs = torch.arange(stored.shape[0]).view(-1, config.head_dim // 2, 2)
        return stored.take(pairs.mT.flatten())
    if stem.endswith("norm") and stem != "ssm_norm" and config.model_type in _ADDS_ONE_TO_NORMS:
        return stored.map(lambda weights: weights - 1)
    if stem == "ssm_a":
        stored = stored.map(lambda rates: torch.log(-rates))
    if config.model_type in _TILES_VALUE_HEADS:
        return _group_value_heads(stored, stem, config)
    return stored


def _group_value_heads(stored: Lazy, stem: str, config: Any) -> Lazy:
    """A checkpoint has the value heads of each key head together. GGUF has the first value head
    of every key head, then the second of every one, and so on.
    """
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads

    def tiled(head_size: int) -> Tensor:
        """For each stored place, the checkpoint's."""
        grouped = torch.arange(heads * head_size).view(key_heads, -1, head_size)
        return grouped.transpose(0, 1).flatten()

    if heads == key_heads:
        return stored
    match stem:
        case "ssm_a" | "ssm_dt" | "ssm_alpha" | "ssm_beta":
            return stored.take(tiled(1).argsort())
        case "attn_qkv" | "attn_gate" | "ssm_conv1d":  # Any queries and keys come first.
            values = tiled(config.linear_value_head_dim).argsort()
            start = stored.shape[0] - len(values)
            return stored.take(torch.cat([torch.arange(start), start + values]))
        case "ssm_out":
            return _with_order(stored, tiled(config.linear_value_head_dim))
    return stored


def _with_order(stored: Lazy, order: Tensor) -> Lazy:
    """Column j multiplies input order[j]. Packed columns share scales, so they cannot move."""
    if not stored.layout:
        columns = order.argsort()
        return Lazy(stored.shape, lambda rows: stored[rows][:, columns])
    layout = replace(stored.layout, order=tuple(order.tolist()))
    runs = [Run(layout, stored.shape[0])]
    return Lazy(
        stored.shape, lambda rows: replace(stored.packed(rows), layout=layout), lambda: runs
    )
