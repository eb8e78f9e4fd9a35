"""Qwen2, Qwen3, and the hybrids of delta nets and attention that follow them."""

from dataclasses import replace

import torch

from runtime.decoder import Decoder
from runtime.families.blueprint import HEAD_NORMS, Blueprint
from runtime.geometry import Recurrence, Rope, Routing
from runtime.layers.attention import Attention
from runtime.layers.feed_forward import Gated
from runtime.layers.linear import Linear, Role, fuse
from runtime.layers.parameters import Norm, Vectors
from runtime.layers.recurrent import LinearAttention
from runtime.layers.residual import Block, Sum
from runtime.weights.lazy import constant
from runtime.weights.scope import Scope


def qwen2(model: Blueprint) -> Decoder:
    rope, layers = model.rope(), []
    for index, scope in model.layers():
        heads = model.heads(rope, window=model.window(index))
        mixer = model.attention(scope / "self_attn", heads, bias=True, output_bias=False)
        layers.append(model.layer(scope, mixer, model.mlp(scope / "mlp")))
    return model.decoder(layers)


def qwen3(model: Blueprint) -> Decoder:
    """With or without experts. Also Qwen3-VL's text model."""
    config, rope, layers = model.config, model.rope(), []
    config.expect(use_qk_norm=True)
    for index, scope in model.layers():
        window = model.window(index) if config.get("layer_types") else config.get("sliding_window")
        mixer = model.attention(
            scope / "self_attn",
            model.heads(rope, window=window),
            bias=config.attention_bias,
            head_norms=HEAD_NORMS,
        )
        layers.append(model.layer(scope, mixer, _feed_forward(model, scope / "mlp", index)))
    return model.decoder(layers)


def qwen3_5(model: Blueprint) -> Decoder:
    """With or without experts. Also Qwen3.6 and Qwen3-Next."""
    model = replace(model, norm_offset=1)
    config, rope, layers = model.config, model.rope(partial=True), []
    config.expect(attn_output_gate=True, output_gate_type="swish", hidden_act="silu")
    config.ignore("full_attention_interval")
    for index, scope in model.layers():
        kind = model.layer_type(index, "linear_attention", "full_attention")
        mixer: Block = (
            _delta_net(model, scope / "linear_attn")
            if kind == "linear_attention"
            else _gated_attention(model, scope / "self_attn", rope)
        )
        layers.append(model.layer(scope, mixer, _feed_forward(model, scope / "mlp", index)))
    return model.decoder(layers)


def _gated_attention(model: Blueprint, scope: Scope, rope: Rope) -> Attention:
    heads, bias = model.heads(rope), model.config.attention_bias
    both = model.linear(scope / "q_proj", 2 * heads.queries * heads.size, bias=bias)
    queries, gates = torch.arange(both.weight.shape[0]).view(-1, 2, heads.size).unbind(1)
    projections = model.projections(scope, heads, bias)
    projections |= {"queries": both.take(queries.flatten()), "gates": both.take(gates.flatten())}
    return model.attention(scope, heads, bias=bias, head_norms=HEAD_NORMS, projections=projections)


def _delta_net(model: Blueprint, scope: Scope) -> LinearAttention:
    config = model.config
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim
    recurrence = Recurrence(
        heads, config.linear_num_key_heads, config.linear_key_head_dim, size, delta_rule=True
    )
    channels = sum(recurrence.widths[:3])
    if config.model_type == "qwen3_next":
        projection = _projection_by_key_head(model, scope, recurrence)
    else:
        widths = {"qkv": channels, "a": heads, "b": heads, "z": heads * size}
        projection = fuse([model.linear(scope / f"in_proj_{p}", n) for p, n in widths.items()])
    rates = model.decay_rates(scope, heads)
    norm = scope.tensor("norm.weight", size).take(torch.arange(size).repeat(heads))
    return LinearAttention(
        recurrence,
        projection,
        Vectors(model.filters(scope / "conv1d", channels, config.linear_conv_kernel_dim, False)),
        Vectors([rates, scope.tensor("dt_bias", heads), constant(0, heads)]),
        Norm(norm, model.epsilon, groups=heads),
        model.output(scope / "out_proj", heads * size),
    )


def _projection_by_key_head(model: Blueprint, scope: Scope, recurrence: Recurrence) -> Linear:
    """Qwen3-Next stores the rows of each key head together."""

    def parts(name: str, widths: list[int]) -> list[Linear]:
        stored, groups = model.linear(scope / name, sum(widths)), recurrence.key_heads
        rows = torch.arange(sum(widths)).view(groups, -1)
        return [stored.take(own.flatten()) for own in rows.split([n // groups for n in widths], 1)]

    keys, _, values, _ = recurrence.widths
    *inputs, gates = parts("in_proj_qkvz", [keys, keys, values, values])
    betas, steps = parts("in_proj_ba", [recurrence.heads, recurrence.heads])
    return fuse([*inputs, steps, betas, gates])


def _feed_forward(model: Blueprint, scope: Scope, index: int) -> Block:
    config = model.config
    config.ignore("intermediate_size")  # No layer may need it.
    is_dense = index in config.get("mlp_only_layers", ())
    is_skipped = (index + 1) % config.get("decoder_sparse_step", 1)
    if not (count := config.get("num_experts")) or is_dense or is_skipped:
        return model.mlp(scope)
    experts = model.experts(
        Routing(count, config.num_experts_per_tok, normalized=config.get("norm_topk_prob", True)),
        model.linear(scope / "gate", count),
        model.expert_mlp(scope / "experts", count, config.moe_intermediate_size),
    )
    if not (size := config.get("shared_expert_intermediate_size")):
        return experts
    gate = replace(model.linear(scope / "shared_expert_gate", 1), role=Role.ROUTER)
    return Sum([experts, Gated(gate, model.mlp(scope / "shared_expert", size))])
