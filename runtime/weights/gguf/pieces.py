"""Converters merge some tensors and cut others up. This gives each as its checkpoint had it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.weights.gguf.files import Files
from runtime.weights.gguf.metadata import damaged
from runtime.weights.lazy import Lazy, concatenate, constant
from runtime.weights.source import Shape

DELTA_NETS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


@dataclass(frozen=True)
class Pieces:
    """One layer's weights or biases, whose rows have one shape."""

    files: Files
    config: Any
    prefix: str  # such as "blk.0."
    suffix: str  # such as ".weight"
    row_shape: Shape

    def tensor(self, stem: str) -> Lazy:
        if stem == "ffn_down_exps" and self.suffix == ".scale":
            return self._expert_factors()
        if self._has(stem):
            return self._stored(stem)
        match stem:
            case "attn_q" | "attn_k" | "attn_v" if self._has("attn_qkv"):
                return self._split_attention()[stem]
            case "attn_qkv" | "attn_gate" if self._has("attn_qkv_gate"):
                return self._split_delta_net()[stem]
            case "ssm_beta" | "ssm_alpha" if self._has("ssm_beta_alpha"):
                heads = self.config.linear_num_value_heads
                return self._split("ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)[stem]
            case "ssm_in" if self.config.model_type == "qwen3_next":
                return self._join_by_key_head()
            case "attn_kv_b":
                return self._join_latent()
            case "ffn_gate_up_exps":
                return self._join_experts()
            case "ffn_gate_up_shexp":
                return concatenate([self.tensor("ffn_gate_shexp"), self.tensor("ffn_up_shexp")])
            case "ffn_gate_shexp" | "ffn_up_shexp" | "ffn_down_shexp":
                # Granite's shared MLP is stored as a plain one if there are no experts.
                return self._stored(stem.removesuffix("_shexp"))
        raise damaged(f"it has no tensor {self._name(stem)}")

    def _name(self, stem: str) -> str:
        return self.prefix + stem + self.suffix

    def _has(self, stem: str) -> bool:
        return self._name(stem) in self.files

    def _stored(self, stem: str, rows: int | None = None) -> Lazy:
        stored = self.files.rows(self._name(stem), self.row_shape)
        if rows is not None and stored.shape[0] != rows:
            raise damaged(f"its tensor {self._name(stem)} has {stored.shape[0]} rows, not {rows}")
        return stored

    def _split(self, stem: str, **counts: int) -> dict[str, Lazy]:
        total = sum(counts.values())
        stored, parts = self._stored(stem, total), torch.arange(total).split(list(counts.values()))
        return {name: stored.take(rows) for name, rows in zip(counts, parts, strict=True)}

    def _split_attention(self) -> dict[str, Lazy]:
        queries = self.files.info(f"{self.prefix}attn_output.weight").shape[-1]
        if self.config.model_type in DELTA_NETS:  # Each query has a gate beside it.
            queries *= 2
        keys = max(0, self._stored("attn_qkv").shape[0] - queries) // 2
        return self._split("attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)

    def _delta_net_widths(self) -> tuple[int, int]:
        config = self.config
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        return keys, config.linear_num_value_heads * config.linear_value_head_dim

    def _split_delta_net(self) -> dict[str, Lazy]:
        keys, values = self._delta_net_widths()
        return self._split("attn_qkv_gate", attn_qkv=2 * keys + values, attn_gate=values)

    def _join_by_key_head(self) -> Lazy:
        keys, values = self._delta_net_widths()
        parts = self._stored("attn_qkv", 2 * keys + values), self._stored("attn_gate", values)
        order = _alternating([keys, keys, values, values], self.config.linear_num_key_heads)
        return concatenate(parts).take(order)

    def _join_experts(self) -> Lazy:
        experts, _, size = self.files.info(f"{self.prefix}ffn_down_exps.weight").shape
        rows = experts * size
        halves = concatenate([self._stored(f"ffn_{half}_exps", rows) for half in ("gate", "up")])
        # In gpt-oss, each row of the gate lies beside the row that it multiplies.
        turns = rows if self.config.model_type == "gpt_oss" else experts
        return halves.take(_alternating([rows, rows], turns))

    def _join_latent(self) -> Lazy:
        heads, (rank,) = self.config.num_attention_heads, self.row_shape
        key_size, value_size = self.config.qk_nope_head_dim, self.config.v_head_dim
        stored = self.files.rows(self._name("attn_k_b"), (key_size,))
        if stored.shape[0] != heads * rank:
            raise damaged(f"its tensor {self._name('attn_k_b')} does not fit its heads")
        keys = stored.transposed(heads)
        values = self._stored("attn_v_b", heads * value_size)
        order = _alternating([heads * key_size, heads * value_size], heads)
        return concatenate([keys, values]).take(order)

    def _expert_factors(self) -> Lazy:
        """Gemma 4's share a tensor with NVFP4's, and must not be applied twice."""
        if self.files.has_factors(f"{self.prefix}ffn_down_exps.weight"):
            return constant(1.0, self.config.num_experts)
        return self._stored("ffn_down_exps")


def _alternating(counts: list[int], turns: int) -> Tensor:
    """For parts that lie end to end, the order which takes an equal share of each in turn."""
    parts = torch.arange(sum(counts)).split(counts)
    return torch.cat([part.view(turns, -1) for part in parts], dim=1).flatten()
