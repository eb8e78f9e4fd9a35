"""Reads the sizes that the fused decoder needs from a config, if it can run that model exactly."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from runtime.operations import Geometry, Heads

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Dynamic scaling starts past max_position_embeddings, which is as far as we serve.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    geometry: Geometry
    vocab_size: int
    hidden_size: int
    mlp_size: int
    attention_bias: bool = False  # on queries, keys and values
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    tied_embeddings: bool = False

    @property
    def layer_parameters(self) -> int:
        """Of all the layers together."""
        widths = (2 * (h.queries + h.kv) * h.size + 3 * self.mlp_size for h in self.geometry.layers)
        return self.hidden_size * sum(widths)


def fits_decoder(config: Any) -> bool:
    return (
        config.model_type in FAMILIES
        and not getattr(config, "quantization_config", None)
        and getattr(config, "is_causal", True)
        and config.hidden_act in ("silu", "swish")
        and config.num_attention_heads % config.num_key_value_heads == 0
        and _head_size(config) % 2 == 0
        and config.rope_parameters.get("rope_type") in ROPE_TYPES
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and set(getattr(config, "layer_types", None) or ())
        <= {"full_attention", "sliding_attention"}
    )


def read_architecture(config: Any) -> Architecture:
    family, size = config.model_type, _head_size(config)
    counts = config.num_attention_heads, config.num_key_value_heads
    layers = tuple(Heads(*counts, size, size**-0.5, window) for window in _windows(config))
    biased = family in ("llama", "qwen3") and config.attention_bias
    return Architecture(
        Geometry(layers, *_rope(config), config.rms_norm_eps),
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
        attention_bias=biased or family == "qwen2",
        output_bias=biased,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
    )


def _head_size(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _rope(config: Any) -> tuple[torch.Tensor, float]:
    parameters, size = config.rope_parameters, _head_size(config)
    if parameters["rope_type"] == "default":
        return 1 / parameters["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    return frequencies.float(), float(scale)


def _windows(config: Any) -> list[int | None]:
    if config.model_type in ("llama", "mistral"):
        window = config.sliding_window if config.model_type == "mistral" else None
        return [window] * config.num_hidden_layers
    kinds = config.layer_types
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
