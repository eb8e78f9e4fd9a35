"""How each GGUF architecture's config differs from what they all have in common.

Converters leave some settings out, and llama.cpp knows them by the architecture. So do we. Where a
tensor's presence or shape shows a setting, we trust that, since the keys have changed over time.
"""

from collections.abc import Callable
from typing import Any

from gguf import ExpertGatingFuncType as Gating

from runtime.errors import refusal
from runtime.weights.gguf.metadata import (
    LARGEST_COUNT,
    LARGEST_WIDTH,
    LONGEST_CONTEXT,
    Metadata,
    damaged,
)
from runtime.weights.gguf.rope import USUAL_THETA, original_context, rope_parameters

Settings = dict[str, Any]

EPSILON = "attention.layer_norm_rms_epsilon"
GEMMA_3_27B_LAYERS = 62
DEEPSEEK_V3 = (61, 256)  # layers and experts


def llama(metadata: Metadata, common: Settings) -> Settings:
    """Also Mistral, Mixtral and Mistral 3."""
    if metadata.layers_with("ffn_gate_inp.weight"):
        return _model(metadata, "mixtral") | _local_experts(metadata)
    if beta := metadata.number("attention.temperature_scale", 0):
        rope = common["rope_parameters"] | {
            "llama_4_scaling_beta": beta,
            "original_max_position_embeddings": original_context(metadata),
        }
        return _model(metadata, "ministral3") | {"rope_parameters": rope}
    if common["hidden_size"] % common["num_attention_heads"]:  # Llama's config rejects this.
        return _model(metadata, "mistral") | {"sliding_window": None}
    return _model(metadata, "llama") | _attention_bias(metadata) | _mlp_bias(metadata)


def smollm3(metadata: Metadata, common: Settings) -> Settings:
    is_rotated = metadata.by_layer("attention.rope_pattern", _all_but_every(4, metadata))
    biases = _attention_bias(metadata) | _mlp_bias(metadata)
    return _model(metadata, "smollm3") | biases | {"no_rope_layers": is_rotated}


def phi3(metadata: Metadata, common: Settings) -> Settings:
    return _model(metadata, "phi3") | {"sliding_window": _window(metadata, default=0) or None}


def minimax_m2(metadata: Metadata, common: Settings) -> Settings:
    metadata.expect("expert_gating_func", Gating.SIGMOID)
    return _model(metadata, "minimax_m2") | _local_experts(metadata)


def gpt_oss(metadata: Metadata, common: Settings) -> Settings:
    metadata.expect("rope.freq_base_swa", common["rope_parameters"]["rope_theta"])
    return _model(metadata, "gpt_oss") | _local_experts(metadata) | _windows(metadata, period=2)


def qwen2(metadata: Metadata, common: Settings) -> Settings:
    return _model(metadata, "qwen2")


def qwen3(metadata: Metadata, common: Settings) -> Settings:
    """Also Qwen3-VL, which reads text in the same way."""
    return _model(metadata, "qwen3") | _attention_bias(metadata)


def qwen3_moe(metadata: Metadata, common: Settings) -> Settings:
    return qwen3(metadata, common) | _qwen_experts(metadata) | {"model_type": "qwen3_moe"}


def qwen3_5(metadata: Metadata, common: Settings) -> Settings:
    metadata.ignore("attention.recurrent_layers", "full_attention_interval")
    heads, value_size = _recurrent_heads(metadata)
    key_heads = metadata.count("ssm.group_count")
    if heads % key_heads:
        raise damaged(f"it has {heads} value heads for {key_heads} key heads")
    rope = {"partial_rotary_factor": 1.0} | common["rope_parameters"]
    return qwen3(metadata, common) | {
        "model_type": "qwen3_5_text",
        "rope_parameters": rope,
        "layer_types": _layer_types(metadata, linear_attention="ssm_out.weight"),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": key_heads,
        "linear_value_head_dim": value_size,
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
    }


def qwen3_5_moe(metadata: Metadata, common: Settings) -> Settings:
    """Also Qwen3-Next."""
    is_next = metadata.architecture == "qwen3next"
    own = {
        "model_type": "qwen3_next" if is_next else "qwen3_5_moe_text",
        "shared_expert_intermediate_size": _shared_size(metadata),
    }
    return qwen3_5(metadata, common) | _qwen_experts(metadata) | own


def gemma3(metadata: Metadata, common: Settings) -> Settings:
    scalar = common["head_dim"]
    if metadata.layers == GEMMA_3_27B_LAYERS:
        scalar = common["hidden_size"] // common["num_attention_heads"]
    own = {"query_pre_attn_scalar": scalar}
    return _model(metadata, "gemma3_text") | _gemma(metadata, common["rope_parameters"]) | own


def gemma4(metadata: Metadata, common: Settings) -> Settings:
    if common["rope_parameters"].keys() - {"rope_type", "rope_theta"}:
        raise refusal("it changes Gemma 4's rope")
    # GGUF stores the share that is rotated as divisors, which are checked after the download.
    rope = common["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    settings = _model(metadata, "gemma4_text") | _gemma(metadata, rope)
    if settings["layer_types"][-1] != "full_attention":
        raise refusal("its last layer has a window")
    kv_by_layer = metadata.by_layer("attention.head_count_kv")
    kv_heads = dict(zip(settings["layer_types"], kv_by_layer, strict=True))
    head_size = metadata.count("attention.key_length_swa")
    metadata.expect("attention.value_length_swa", head_size)
    metadata.expect("rope.dimension_count_swa", head_size)
    borrowers = metadata.count("attention.shared_kv_layers", 0, most=metadata.layers - 1)
    last_size = metadata.shape(f"blk.{metadata.layers - 1}.ffn_down.weight", axes=2)[1]
    full = {"head_dim": common["head_dim"], "num_key_value_heads": kv_heads["full_attention"]}
    with_keys, with_values = (set(metadata.layers_with(f"attn_{role}.weight")) for role in "kv")
    settings |= {
        "head_dim": head_size,
        "num_key_value_heads": kv_heads.get("sliding_attention", kv_heads["full_attention"]),
        "per_layer_config": {
            index: full
            for index, kind in enumerate(settings["layer_types"])
            if kind == "full_attention"
        },
        "attention_k_eq_v": bool(with_keys - with_values),
        "num_kv_shared_layers": borrowers,
        "use_double_wide_mlp": last_size != common["intermediate_size"],
        "hidden_size_per_layer_input": metadata.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": common["vocab_size"],
    }
    if not metadata.layers_with("ffn_gate_inp.weight"):
        return settings
    count, chosen, size = _experts(metadata)
    experts = {"num_experts": count, "top_k_experts": chosen, "moe_intermediate_size": size}
    return settings | experts | {"enable_moe_block": True}


def granite(metadata: Metadata, common: Settings) -> Settings:
    """Dense, with experts or hybrid. Granite 4 has Mamba's keys even if it has no such layer."""
    settings = _model(metadata, "granite") | _attention_bias(metadata)
    settings |= {
        "embedding_multiplier": metadata.number("embedding_scale", 1),
        "residual_multiplier": metadata.number("residual_scale", 1),
        "attention_multiplier": metadata.number("attention.scale", common["head_dim"] ** -0.5),
        "logits_scaling": metadata.number("logit_scale", 1),
    }
    experts = _local_experts(metadata) if metadata.layers_with("ffn_gate_inp.weight") else {}
    has_rope = metadata.get("rope.scaling.finetuned", True)  # Granite gives the key this meaning.
    if "ssm.state_size" in metadata:
        hybrid = {
            "model_type": "granitemoehybrid",
            "position_embedding_type": "rope" if has_rope else "nope",
            "shared_intermediate_size": _shared_size(metadata) or common["intermediate_size"],
            "num_local_experts": 0,
        }
        return settings | _granite_mamba(metadata, common) | hybrid | experts
    if not has_rope or _shared_size(metadata):
        raise refusal("it has no rope or has a shared expert, and is not Granite 4")
    if experts:
        return settings | experts | {"model_type": "granitemoe"}
    return settings | _mlp_bias(metadata)


def _granite_mamba(metadata: Metadata, common: Settings) -> Settings:
    heads, size = _recurrent_heads(metadata)
    return {
        "layer_types": _layer_types(metadata, linear_attention="ssm_out.weight"),
        "mamba_n_heads": heads,
        "mamba_d_head": size,
        "mamba_expand": heads * size // common["hidden_size"],
        "mamba_n_groups": metadata.count("ssm.group_count"),
        "mamba_d_state": metadata.count("ssm.state_size"),
        "mamba_d_conv": metadata.count("ssm.conv_kernel"),
        "mamba_conv_bias": bool(metadata.layers_with("ssm_conv1d.bias")),
        "mamba_proj_bias": bool(metadata.layers_with("ssm_in.bias")),
    }


def nemotron_h(metadata: Metadata, common: Settings) -> Settings:
    heads, size = _recurrent_heads(metadata)
    epsilon = metadata.number(EPSILON if EPSILON in metadata else "attention.layer_norm_epsilon")
    settings: Settings = {
        "model_type": "nemotron_h",
        "rope_parameters": {},
        "layer_norm_epsilon": epsilon,
        "layers_block_type": _layer_types(
            metadata,
            linear_attention="ssm_out.weight",
            moe="ffn_gate_inp.weight",
            mlp="ffn_down.weight",
        ),
        "mamba_num_heads": heads,
        "mamba_head_dim": size,
        "n_groups": metadata.count("ssm.group_count"),
        "ssm_state_size": metadata.count("ssm.state_size"),
        "conv_kernel": metadata.count("ssm.conv_kernel"),
        "use_conv_bias": bool(metadata.layers_with("ssm_conv1d.bias")),
        "use_bias": bool(metadata.layers_with("ssm_in.bias")),
        "mlp_bias": any(map(metadata.layers_with, ("ffn_up.bias", "ffn_up_shexp.bias"))),
    }
    if "moe" not in settings["layers_block_type"]:
        metadata.ignore(*_ROUTING_KEYS)  # Converters may write transformers' defaults for these.
        return settings
    shared = {
        "moe_shared_expert_intermediate_size": _shared_size(metadata),
        "moe_latent_size": metadata.layer_shape("ffn_latent_down.weight", axes=2)[0] or None,
    }
    return settings | _grouped_experts(metadata) | shared


def lfm2(metadata: Metadata, common: Settings) -> Settings:
    return {
        "model_type": "lfm2",
        "norm_eps": metadata.number(EPSILON),
        "layer_types": _layer_types(metadata, conv="shortconv.conv.weight"),
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "conv_bias": bool(metadata.layers_with("shortconv.conv.bias")),
        "block_auto_adjust_ff_dim": False,
    }


def deepseek_v3(metadata: Metadata, common: Settings) -> Settings:
    """Also GLM-4.7-Flash."""
    # Newer files give the plain keys the sizes of the latent, and have further keys for a head's.
    suffix = "_mla" if "attention.key_length_mla" in metadata else ""
    size = metadata.count(f"attention.key_length{suffix}")
    rotated = metadata.count("rope.dimension_count", most=size - 1)
    settings = _model(metadata, "deepseek_v3") | _deepseek_experts(metadata)
    return settings | {
        "rope_parameters": rope_parameters(metadata, rotated),
        "num_key_value_heads": common["num_attention_heads"],
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": size - rotated,
        "v_head_dim": metadata.count(f"attention.value_length{suffix}"),
        "q_lora_rank": metadata.count("attention.q_lora_rank", 0, LARGEST_WIDTH) or None,
        "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
        "attention_bias": bool(metadata.layers_with("attn_output.bias")),
    }


def glm4(metadata: Metadata, common: Settings) -> Settings:
    if "rope.dimension_sections" in metadata:  # The converter reorders the rows of GLM-4V.
        raise metadata.unsupported("rope.dimension_sections")
    rope = {"partial_rotary_factor": 1.0} | common["rope_parameters"]
    return _model(metadata, "glm4") | _attention_bias(metadata) | {"rope_parameters": rope}


def glm4_moe(metadata: Metadata, common: Settings) -> Settings:
    settings = _model(metadata, "glm4_moe") | _attention_bias(metadata)
    own = {
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
        "use_qk_norm": bool(metadata.layers_with("attn_q_norm.weight")),
    }
    return settings | _deepseek_experts(metadata) | own


def _model(metadata: Metadata, model_type: str) -> Settings:
    return {"model_type": model_type, "rms_norm_eps": metadata.number(EPSILON)}


def _attention_bias(metadata: Metadata) -> Settings:
    return {"attention_bias": any(map(metadata.layers_with, ("attn_q.bias", "attn_qkv.bias")))}


def _mlp_bias(metadata: Metadata) -> Settings:
    return {"mlp_bias": bool(metadata.layers_with("ffn_up.bias"))}


def _all_but_every(period: int, metadata: Metadata) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(metadata.layers)]


def _layer_types(metadata: Metadata, **tensors: str) -> list[str]:
    """Each type is known by a tensor that only it has. The other layers have full attention."""
    kinds = ["full_attention"] * metadata.layers
    for kind, tensor in tensors.items():
        for index in metadata.layers_with(tensor):
            kinds[index] = kind
    return kinds


def _window(metadata: Metadata, default: int | None = None) -> int:
    return metadata.count("attention.sliding_window", default, LONGEST_CONTEXT)


def _windows(metadata: Metadata, period: int) -> Settings:
    """Unless the file says otherwise, the last layer of each period has no window."""
    key = "attention.sliding_window_pattern"
    if not (window := _window(metadata, default=0)):
        return {"layer_types": _layer_types(metadata)}
    if isinstance(metadata.get(key, period), int):
        is_windowed: list[Any] = _all_but_every(metadata.count(key, period), metadata)
    else:
        is_windowed = metadata.by_layer(key)
    kinds = ["sliding_attention" if each else "full_attention" for each in is_windowed]
    return {"sliding_window": window, "layer_types": kinds}


def _gemma(metadata: Metadata, full_rope: Settings) -> Settings:
    theta = metadata.number("rope.freq_base_swa", USUAL_THETA)
    own = {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": theta},
            "full_attention": full_rope,
        },
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
    }
    return _windows(metadata, period=6) | _attention_bias(metadata) | own


def _recurrent_heads(metadata: Metadata) -> tuple[int, int]:
    """How many there are, and the size of each one's values."""
    heads = metadata.count("ssm.time_step_rank")
    return heads, metadata.count("ssm.inner_size", most=LARGEST_WIDTH) // heads


def _experts(metadata: Metadata) -> tuple[int, int, int]:
    """How many there are, how many are chosen, and the size of each."""
    count, _, size = metadata.layer_shape("ffn_down_exps.weight", axes=3)
    if not count:
        raise refusal("it has no ffn_down_exps, so it lacks experts or is from an early converter")
    if count > LARGEST_COUNT:
        raise damaged(f"it has {count} experts")
    return count, metadata.count("expert_used_count", most=count), size


def _shared_size(metadata: Metadata) -> int:
    return metadata.layer_shape("ffn_down_shexp.weight", axes=2)[1]


def _local_experts(metadata: Metadata) -> Settings:
    count, chosen, size = _experts(metadata)
    return {"num_local_experts": count, "num_experts_per_tok": chosen, "intermediate_size": size}


def _qwen_experts(metadata: Metadata) -> Settings:
    count, chosen, size = _experts(metadata)
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": size,
        "norm_topk_prob": True,
    }


_ROUTING_KEYS = (
    "expert_used_count",
    "expert_group_count",
    "expert_group_used_count",
    "expert_weights_norm",
    "expert_weights_scale",
)


def _grouped_experts(metadata: Metadata) -> Settings:
    """DeepSeek-V3's router. Some files do not name its sigmoid, but only it has a bias."""
    count, chosen, size = _experts(metadata)
    is_sigmoid = metadata.get("expert_gating_func", Gating.SIGMOID) == Gating.SIGMOID
    if not is_sigmoid or not metadata.layers_with("exp_probs_b.bias"):
        raise refusal("it routes by softmax or with no bias, as DeepSeek-V2 does")
    # Converters did not store the groups when DeepSeek-V3 and R1 were published.
    groups, chosen_groups = (8, 4) if (metadata.layers, count) == DEEPSEEK_V3 else (1, 1)
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": size,
        "n_group": metadata.count("expert_group_count", 0) or groups,
        "topk_group": metadata.count("expert_group_used_count", 0) or chosen_groups,
        "norm_topk_prob": bool(metadata.get("expert_weights_norm", False)),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1.0,
    }


def _deepseek_experts(metadata: Metadata) -> Settings:
    settings = _grouped_experts(metadata)
    return settings | {
        "first_k_dense_replace": len(metadata.layers_with("ffn_down.weight")),
        "n_shared_experts": _shared_size(metadata) // settings["moe_intermediate_size"],
        "num_nextn_predict_layers": 0,
    }


ARCHITECTURES: dict[str, Callable[[Metadata, Settings], Settings]] = {
    "deepseek2": deepseek_v3,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "glm4": glm4,
    "glm4moe": glm4_moe,
    "gpt-oss": gpt_oss,
    "granite": granite,
    "granitehybrid": granite,
    "granitemoe": granite,
    "lfm2": lfm2,
    "llama": llama,
    "minimax-m2": minimax_m2,
    "mistral3": llama,
    "nemotron_h": nemotron_h,
    "nemotron_h_moe": nemotron_h,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen35": qwen3_5,
    "qwen35moe": qwen3_5_moe,
    "qwen3moe": qwen3_moe,
    "qwen3next": qwen3_5_moe,
    "qwen3vl": qwen3,
    "qwen3vlmoe": qwen3_moe,
    "smollm3": smollm3,
}
