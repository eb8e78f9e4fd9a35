"""Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from runtime.decoder import Decoder
from runtime.families.blueprint import Blueprint
from runtime.families.deepseek import grouped_experts
from runtime.families.mamba import mamba2
from runtime.geometry import Recurrence
from runtime.layers.feed_forward import MLP, Embedding
from runtime.layers.residual import Block, Layer, Normed, Sum
from runtime.weights.scope import Scope

MIXERS = ("linear_attention", "full_attention")


def nemotron_h(model: Blueprint) -> Decoder:
    model = replace(model, epsilon_field="layer_norm_epsilon", activation_field="mlp_hidden_act")
    config, layers = model.config, []
    config.expect(mamba_hidden_act="silu", norm_eps=model.epsilon, rms_norm_eps=model.epsilon)
    config.expect(mamba_state_dim=config.ssm_state_size, mamba_num_groups=config.n_groups)
    config.expect(num_query_groups=config.num_key_value_heads, attention_head_dim=model.head_size)
    config.ignore("time_step_rank")  # Only the first Mamba has such a projection.
    config.ignore("chunk_size", "expand", "use_mamba_kernels", "residual_in_fp32")
    config.ignore("moe_shared_expert_overlap", "rescale_prenorm_residual", "intermediate_size")
    config.ignore("time_step_min", "time_step_max", "time_step_floor")  # for initialisation
    for index, scope in model.layers():
        kind = model.layer_type(index, *MIXERS, "mlp", "moe")
        block = Normed(model.norm(scope / "norm"), _block(model, scope / "mixer", kind))
        layers.append(Layer(block, []) if kind in MIXERS else Layer(None, [block]))
    table = model.table("embeddings", config.vocab_size, model.width)
    model.embedding = Embedding(table, range(model.width))
    return model.decoder(layers, final_norm="norm_f")


def _block(model: Blueprint, scope: Scope, kind: str) -> Block:
    config = model.config
    if kind == "full_attention":
        return model.attention(scope, model.heads(rope=None))
    if kind == "mlp":
        return _mlp(model, scope, config.intermediate_size)
    if kind == "moe":
        return _experts(model, scope)
    recurrence = Recurrence(
        heads=config.mamba_num_heads,
        key_heads=config.n_groups,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        delta_rule=False,
    )
    return mamba2(
        model, scope, recurrence, config.conv_kernel, config.use_conv_bias, config.use_bias
    )


def _mlp(model: Blueprint, scope: Scope, size: int) -> MLP:
    bias = model.config.mlp_bias
    up = model.linear(scope / "up_proj", size, bias=bias)
    return MLP(up, model.output(scope / "down_proj", size, bias), model.activation)


def _experts(model: Blueprint, scope: Scope) -> Block:
    config = model.config
    count, size, latent = (
        config.n_routed_experts,
        config.moe_intermediate_size,
        config.moe_latent_size,
    )
    mlp = model.expert_mlp(scope / "experts", count, size, latent or model.width, gated=False)
    experts = grouped_experts(model, scope, mlp)
    if latent:
        experts.before = model.linear(scope / "fc1_latent_proj", latent, bias=config.mlp_bias)
        experts.after = model.output(scope / "fc2_latent_proj", latent, config.mlp_bias)
    shared = _mlp(model, scope / "shared_experts", config.moe_shared_expert_intermediate_size)
    return Sum([experts, shared])
