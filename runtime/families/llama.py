"""Llama, and the families that differ from it in little."""

from dataclasses import replace

import torch

from runtime.decoder import Decoder
from runtime.families.blueprint import Blueprint
from runtime.geometry import Routing
from runtime.layers.feed_forward import Experts
from runtime.layers.linear import Linear
from runtime.weights.lazy import Lazy
from runtime.weights.scope import Scope


def llama(model: Blueprint) -> Decoder:
    config, rope, layers = model.config, model.rope(), []
    for _, scope in model.layers():
        mixer = model.attention(scope / "self_attn", model.heads(rope), bias=config.attention_bias)
        layers.append(model.layer(scope, mixer, model.mlp(scope / "mlp", bias=config.mlp_bias)))
    return model.decoder(layers)


def smollm3(model: Blueprint) -> Decoder:
    config, rope, layers = model.config, model.rope(), []
    config.ignore("no_rope_layer_interval")  # transformers turns it into no_rope_layers.
    for index, scope in model.layers():
        is_rotated = config.no_rope_layers[index]  # Despite the name, 1 means that it has rope.
        heads = model.heads(rope if is_rotated else None, window=model.window(index))
        mixer = model.attention(scope / "self_attn", heads, bias=config.attention_bias)
        layers.append(model.layer(scope, mixer, model.mlp(scope / "mlp", bias=config.mlp_bias)))
    return model.decoder(layers)


def mistral(model: Blueprint) -> Decoder:
    """Also Mixtral, which has experts, and Mistral 3, whose queries grow with their position."""
    config, layers = model.config, []
    scales_queries = config.model_type == "ministral3"
    rope = model.rope(known=("llama_4_scaling_beta",) if scales_queries else ())
    for _, scope in model.layers():
        mixer = model.attention(
            scope / "self_attn", model.heads(rope, window=config.sliding_window)
        )
        mlp = scope / "mlp"
        block = _experts(model, mlp) if config.model_type == "mixtral" else model.mlp(mlp)
        layers.append(model.layer(scope, mixer, block))
    if not scales_queries:
        return model.decoder(layers)
    beta = config.rope_parameters["llama_4_scaling_beta"]
    period = config.rope_parameters["original_max_position_embeddings"]
    return model.decoder(layers, query_scale=lambda at: 1 + beta * torch.log1p(at // period))


def minimax_m2(model: Blueprint) -> Decoder:
    config, rope, layers = model.config, model.rope(partial=True), []
    config.expect(qk_norm_type="per_layer", use_qk_norm=True, scoring_func="sigmoid")
    config.expect(use_routing_bias=True, attn_type_list=[1] * config.num_hidden_layers)
    config.expect(layernorm_full_attention_beta=1, layernorm_mlp_beta=1)
    # These describe dense layers, shared experts and linear attention, none of which it has.
    config.ignore("mlp_intermediate_size", "shared_moe_mode", "layernorm_linear_attention_beta")
    config.expect(rotary_dim=2 * len(rope.frequencies))
    for _, scope in model.layers():
        attention, heads = scope / "self_attn", model.heads(rope)
        mixer = replace(
            model.attention(attention, heads),
            query_norm=model.norm(attention / "q_norm", heads.queries * heads.size),
            key_norm=model.norm(attention / "k_norm", heads.kv * heads.size),
        )
        bias = scope.tensor("mlp.e_score_correction_bias", config.num_local_experts)
        experts = _experts(model, scope / "mlp", sigmoid=True, choice_bias=bias)
        layers.append(model.layer(scope, mixer, experts))
    return model.decoder(layers)


def _experts(
    model: Blueprint, scope: Scope, sigmoid: bool = False, choice_bias: Lazy | None = None
) -> Experts:
    config = model.config
    count = config.num_local_experts
    return model.experts(
        Routing(count, config.num_experts_per_tok, sigmoid),
        model.linear(scope / "gate", count),
        model.expert_mlp(scope / "experts", count, config.intermediate_size),
        choice_bias=choice_bias,
    )


def phi3(model: Blueprint) -> Decoder:
    """Also Phi-4."""
    config, rope, layers = model.config, model.rope(partial=True), []
    config.ignore("original_max_position_embeddings")  # Only longrope uses it.
    for _, scope in model.layers():
        attention, mlp = scope / "self_attn", scope / "mlp"
        heads = model.heads(rope, window=config.sliding_window)
        widths = [count * heads.size for count in (heads.queries, heads.kv, heads.kv)]
        fused = model.linear(attention / "qkv_proj", sum(widths))
        parts: list[Linear] = [fused.take(rows) for rows in torch.arange(sum(widths)).split(widths)]
        projections = dict(zip(("queries", "keys", "values"), parts, strict=True))
        mixer = model.attention(attention, heads, projections=projections)
        block = model.fused_mlp(mlp / "gate_up_proj", mlp / "down_proj", config.intermediate_size)
        layers.append(model.layer(scope, mixer, block))
    return model.decoder(layers)
