"""The rotary embedding, which GGUF states partly in its metadata and partly in a tensor."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from runtime.errors import refusal
from runtime.weights.gguf.metadata import LONGEST_CONTEXT, Metadata

DIVISORS = "rope_freqs.weight"  # one for each frequency
USUAL_THETA = 10_000.0
# transformers' names for YaRN's optional settings.
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor"}
_LLAMA_3_2 = ((16, 2048), (28, 3072))  # layers and width


def rope_parameters(metadata: Metadata, head_size: int) -> dict[str, Any]:
    if metadata.has("rope_factors_long.weight"):
        raise refusal("its rope is longrope, which makes a token's rotation depend on its batch")
    metadata.expect("rope.scaling.attn_factor", 1.0)
    metadata.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
    parameters = _scaling(metadata) | {"rope_theta": metadata.number("rope.freq_base", USUAL_THETA)}
    if (rotated := metadata.count("rope.dimension_count", head_size, head_size)) != head_size:
        # The product is rounded down, so the share is a little more than exact.
        parameters["partial_rotary_factor"] = (rotated + 1e-6) / head_size
    return parameters


def _scaling(metadata: Metadata) -> dict[str, Any]:
    kind = metadata.get("rope.scaling.type", "linear")
    factor = metadata.number("rope.scaling.factor", 0) or metadata.number("rope.scale_linear", 1)
    if kind not in ("none", "linear", "yarn"):
        raise metadata.unsupported("rope.scaling.type")
    if kind == "yarn":
        return {"rope_type": kind, "factor": factor} | _yarn(metadata)
    if kind == "linear" and factor != 1:
        return {"rope_type": kind, "factor": factor}
    return {"rope_type": "default"}


def _yarn(metadata: Metadata) -> dict[str, Any]:
    prefix, is_gpt_oss = "rope.scaling.yarn_", metadata.architecture == "gpt-oss"
    metadata.expect(f"{prefix}ext_factor", 1.0)
    parameters: dict[str, Any] = {
        name: metadata.number(prefix + key)
        for key, name in _YARN.items()
        if prefix + key in metadata
    }
    parameters["original_max_position_embeddings"] = original_context(metadata)
    # Older converters left this out, and only gpt-oss has it off.
    parameters["truncate"] = bool(metadata.get(f"{prefix}truncate", not is_gpt_oss))
    multiplier = metadata.number(f"{prefix}log_multiplier", 0)
    if multiplier and metadata.architecture == "deepseek2":  # It is stored as a tenth here.
        return parameters | {"mscale": 10 * multiplier, "mscale_all_dim": 10 * multiplier}
    if multiplier:
        return parameters | {"mscale": 1.0, "mscale_all_dim": multiplier}
    return parameters


def original_context(metadata: Metadata) -> int:
    context = metadata.count("context_length", most=LONGEST_CONTEXT)
    return metadata.count("rope.scaling.original_context_length", context, LONGEST_CONTEXT)


def llama3_scaling(metadata: Metadata, width: int, divisors: Tensor | None) -> dict[str, Any]:
    """Published models differ only in the factor, which is the largest of their `divisors`.
    Until those are downloaded, it is the one that Meta's model of this size has.
    """
    usual = 32.0 if (metadata.layers, width) in _LLAMA_3_2 else 8.0
    return {
        "rope_type": "llama3",
        "factor": usual if divisors is None else float(divisors.max()),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def has_divisors(config: Any, divisors: Tensor) -> bool:
    """Whether these give the config's frequencies. In Gemma 4 they are the full layers'."""
    kind, parameters = None, config.rope_parameters
    if config.model_type == "gemma4_text":
        kind, parameters = "full_attention", parameters["full_attention"]
        config = config.per_layer_config[config.layer_types.index(kind)]
    frequencies, _ = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=kind)
    if frequencies.shape != divisors.shape:
        return False
    plain = parameters["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
    return torch.allclose(plain / divisors, frequencies, rtol=1e-3, atol=1e-20)
