"""Granite: dense, with experts, or a hybrid with Mamba-2. All have the same four multipliers."""

from dataclasses import replace

from runtime.decoder import Decoder
from runtime.families.blueprint import Blueprint
from runtime.families.mamba import mamba2
from runtime.geometry import Recurrence, Rope, Routing
from runtime.layers.feed_forward import Experts
from runtime.layers.residual import Block, Layer, Sum
from runtime.weights.scope import Scope


def granite(model: Blueprint) -> Decoder:
    """Dense, or with experts."""
    model = replace(model, residual_scale=model.config.residual_multiplier)
    config, rope, layers = model.config, model.rope(), []
    for _, scope in model.layers():
        block: Block = (
            _experts(model, scope / "mlp")
            if config.model_type == "granitemoe"
            else model.mlp(scope / "mlp", bias=config.mlp_bias)
        )
        layers.append(model.layer(scope, _attention(model, scope, rope), block))
    return _decoder(model, layers)


def granite_hybrid(model: Blueprint) -> Decoder:
    """Granite 4. Some of its sizes have no Mamba layers, and some have no experts."""
    model = replace(model, residual_scale=model.config.residual_multiplier)
    config, layers = model.config, []
    config.expect(normalization_function="rmsnorm", hidden_act="silu")
    config.ignore("mamba_chunk_size", "mamba_expand", "intermediate_size", "num_experts_per_tok")
    recurrence = Recurrence(
        heads=config.mamba_n_heads,
        key_heads=config.mamba_n_groups,
        key_size=config.mamba_d_state,
        value_size=config.mamba_d_head,
        delta_rule=False,
    )
    settings = config.mamba_d_conv, config.mamba_conv_bias, config.mamba_proj_bias
    config.ignore("rope_parameters")  # Sizes with no rope state one too.
    rope = model.rope() if config.position_embedding_type == "rope" else None
    for index, scope in model.layers():
        mixer: Block = _attention(model, scope, rope)
        if model.layer_type(index, "linear_attention", "full_attention") == "linear_attention":
            mixer = mamba2(model, scope / "mamba", replace(recurrence), *settings)
        shared, size = scope / "shared_mlp", config.shared_intermediate_size
        block: Block = model.fused_mlp(shared / "input_linear", shared / "output_linear", size)
        if config.num_local_experts:
            block = Sum([_experts(model, scope / "mlp"), block])
        layers.append(model.layer(scope, mixer, block))
    return _decoder(model, layers)


def _attention(model: Blueprint, scope: Scope, rope: Rope | None) -> Block:
    heads = model.heads(rope, scale=model.config.attention_multiplier)
    return model.attention(scope / "self_attn", heads, bias=model.config.attention_bias)


def _experts(model: Blueprint, scope: Scope) -> Experts:
    config = model.config
    count = config.num_local_experts
    return model.experts(
        Routing(count, config.num_experts_per_tok),
        model.linear(scope / "router", count),
        model.expert_mlp(scope / "experts", count, config.intermediate_size),
    )


def _decoder(model: Blueprint, layers: list[Layer]) -> Decoder:
    decoder = model.decoder(layers)
    decoder.embedding.scale = model.config.embedding_multiplier
    decoder.head.scale = 1 / model.config.logits_scaling
    return decoder
