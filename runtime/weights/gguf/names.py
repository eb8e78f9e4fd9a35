"""GGUF's name for each tensor that the families ask for.

Where GGUF has cut a tensor up, the name is that of the whole, and `Pieces` joins it again.
"""

import re

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
# GGUF's names do not say which block a tensor is in.
_BLOCK = re.compile(r"^(self_attn|linear_attn|mamba|mixer|mlp)\.")

# Each of these has a weight, and may have a bias.
_OUTER_MODULES = {
    "lm_head": "output",
    "model.embed_tokens": "token_embd",
    "model.embeddings": "token_embd",
    "model.norm": "output_norm",
    "model.norm_f": "output_norm",
    "model.embedding_norm": "token_embd_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_MODULES = {
    # Norms.
    "input_layernorm": "attn_norm",
    "operator_norm": "attn_norm",
    "post_self_attn_layernorm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "ffn_norm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_mlp_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    # Attention.
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "q_layernorm": "attn_q_norm",
    "k_layernorm": "attn_k_norm",
    "q_a_proj": "attn_q_a",
    "q_b_proj": "attn_q_b",
    "q_a_layernorm": "attn_q_a_norm",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_b_proj": "attn_kv_b",
    "kv_a_layernorm": "attn_kv_a_norm",
    # Recurrent layers.
    "in_proj": "ssm_in",
    "in_proj_qkvz": "ssm_in",
    "in_proj_ba": "ssm_ba",
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
    "conv1d": "ssm_conv1d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    # Feed-forwards.
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "gate_up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "gate": "ffn_gate_inp",
    "router": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_expert.gate_proj": "ffn_gate_shexp",
    "shared_expert.up_proj": "ffn_up_shexp",
    "shared_expert.down_proj": "ffn_down_shexp",
    "shared_experts.gate_proj": "ffn_gate_shexp",
    "shared_experts.up_proj": "ffn_up_shexp",
    "shared_experts.down_proj": "ffn_down_shexp",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    # Gemma 4's inputs for each layer.
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_TENSORS = {
    "sinks": "attn_sinks.weight",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
# By model type. These take precedence, and they include the block.
_POST_ATTENTION_NORM = {"post_attention_layernorm": "post_attention_norm"}
_EXCEPTIONS = {
    "gemma3_text": _POST_ATTENTION_NORM,
    "gemma4_text": _POST_ATTENTION_NORM,
    "glm4_moe": _POST_ATTENTION_NORM,
    "gpt_oss": _POST_ATTENTION_NORM,
    "qwen3_5_moe_text": _POST_ATTENTION_NORM,
    "qwen3_5_text": _POST_ATTENTION_NORM,
    "qwen3_next": _POST_ATTENTION_NORM,
    "lfm2": {"self_attn.out_proj": "attn_output"},
    "nemotron_h": {"norm": "attn_norm"},
}


def gguf_name(name: str, model_type: str) -> str | None:
    if not (found := _LAYER.fullmatch(name)):
        module, _, suffix = name.rpartition(".")
        return f"{_OUTER_MODULES[module]}.{suffix}" if module in _OUTER_MODULES else None
    layer, name = found.groups()
    if tensor := _TENSORS.get(_BLOCK.sub("", name)):
        return f"blk.{layer}.{tensor}"
    module, _, suffix = name.rpartition(".")
    stem = _EXCEPTIONS.get(model_type, {}).get(module) or _MODULES.get(_BLOCK.sub("", module))
    return stem and f"blk.{layer}.{stem}.{suffix}"
