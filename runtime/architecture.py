"""Reads a checkpoint's config into the sizes that the fused decoder needs, or refuses it."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from runtime.errors import LoadError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Dynamic scaling starts past max_position_embeddings, which is as far as we serve.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees
    max_length: int
    norm_epsilon: float
    attention_bias: bool  # on queries, keys and values
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_embeddings: bool
    rope_frequencies: torch.Tensor  # [head_size / 2]
    rope_scale: float

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.hidden_size * (attention + 3 * self.mlp_size)

    @property
    def parameters(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        return self.layers * self.layer_parameters + tables * self.vocab_size * self.hidden_size


def read_architecture(config: Any) -> Architecture:
    _refuse_unsupported(config)
    family = config.model_type
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    frequencies, rope_scale = _rope(config, head_size)
    biased = family in ("llama", "qwen3") and config.attention_bias
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        windows=_windows(config),
        max_length=_max_length(config),
        norm_epsilon=config.rms_norm_eps,
        attention_bias=biased or family == "qwen2",
        output_bias=biased,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
        rope_frequencies=frequencies,
        rope_scale=rope_scale,
    )


def _refuse_unsupported(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise _refusal(f"is of type {config.model_type}", f"one of {', '.join(FAMILIES)}")
    if quantization := getattr(config, "quantization_config", None):
        raise _refusal(f"is quantised ({quantization.get('quant_method')})", "an unquantised one")
    if other := [name for name in config.architectures or () if not name.endswith("ForCausalLM")]:
        raise _refusal(f"is a {other[0]}", "a causal language model")
    if not getattr(config, "is_causal", True):
        raise _refusal("has is_causal false", "a causal language model")
    if config.hidden_act not in ("silu", "swish"):
        raise _refusal(f"has hidden_act {config.hidden_act}", "one that uses silu")
    if config.num_attention_heads % config.num_key_value_heads:
        raise _refusal("has a num_key_value_heads that does not divide its heads", "another")
    if (kind := config.rope_parameters.get("rope_type")) not in ROPE_TYPES:
        raise _refusal(f"has rope_type {kind}", f"one that uses {', '.join(ROPE_TYPES)}")
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise _refusal("has a partial_rotary_factor", "one that rotates whole heads")
    kinds = set(getattr(config, "layer_types", None) or ())
    if unknown := kinds - {"full_attention", "sliding_attention"}:
        raise _refusal(f"has layer_types {min(unknown)}", "one with full or sliding attention")


def _refusal(fact: str, remedy: str) -> LoadError:
    return LoadError(f"This model {fact}, which Reins cannot run. Choose {remedy}.")


def _rope(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    if head_size % 2:
        raise _refusal(f"has an odd head_dim ({head_size})", "another")
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default":
        return 1 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    return frequencies.float(), float(scale)


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("llama", "mistral"):
        window = config.sliding_window if config.model_type == "mistral" else None
        return (window,) * config.num_hidden_layers
    kinds = config.layer_types
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in kinds)


def _max_length(config: Any) -> int:
    rope = config.rope_parameters
    # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        return max(stretched, int(config.max_position_embeddings))
    return int(config.max_position_embeddings)
