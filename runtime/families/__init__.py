"""Each family turns a config into a list of layers, and names their tensors."""

from collections.abc import Callable
from typing import Any

from runtime.decoder import Decoder
from runtime.families import deepseek, gemma, gpt_oss, granite, lfm2, llama, nemotron, qwen
from runtime.families.blueprint import Blueprint
from runtime.families.fields import Fields, NoFamily, Unsupported
from runtime.geometry import Heads
from runtime.layers.parameters import find
from runtime.weights.scope import Scope
from runtime.weights.source import Weights

FAMILIES: dict[str, Callable[[Blueprint], Decoder]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "glm4": deepseek.glm4,
    "glm4_moe": deepseek.glm4_moe,
    "glm4_moe_lite": deepseek.deepseek_v3,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite,
    "granitemoehybrid": granite.granite_hybrid,
    "lfm2": lfm2.lfm2,
    "llama": llama.llama,
    "minimax_m2": llama.minimax_m2,
    "ministral3": llama.mistral,
    "mistral": llama.mistral,
    "mixtral": llama.mistral,
    "nemotron_h": nemotron.nemotron_h,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen.qwen3_5,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3,
    "qwen3_next": qwen.qwen3_5,
    "qwen3_vl_moe_text": qwen.qwen3,
    "qwen3_vl_text": qwen.qwen3,
    "smollm3": llama.smollm3,
}
# These wrap a text model with other modalities, and change nothing in how it reads text.
MULTIMODAL = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")


def describe(config: Any, weights: Weights) -> Decoder:
    """Raises `Unsupported` if there is no such family, or if this member of one is unusual."""
    text = config.get_text_config(decoder=True) if config.model_type in MULTIMODAL else config
    if text.model_type not in FAMILIES:
        raise NoFamily(f"{text.model_type} is not a tuned family")
    fields = Fields(text)
    fields.expect(is_causal=True)
    decoder = FAMILIES[text.model_type](Blueprint(fields, Scope(weights)))
    fields.check_understood()
    if not find(decoder, Heads):
        raise Unsupported("it has no attention layer")
    return decoder
