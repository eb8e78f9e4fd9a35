"""DeepSeek-V3, and GLM-4.x, which has its experts and in one size its latent attention."""

import math

import torch

from runtime.decoder import Decoder
from runtime.families.blueprint import HEAD_NORMS, Blueprint
from runtime.families.fields import Unsupported
from runtime.families.rope import pairs_to_halves, read_rope
from runtime.geometry import Routing
from runtime.layers.attention import LatentAttention
from runtime.layers.feed_forward import MLP, Experts
from runtime.layers.linear import Linear, fuse
from runtime.layers.parameters import Norm
from runtime.layers.residual import Block, Layer, Normed, Sum
from runtime.weights.scope import Scope

LATENT_EPSILON = 1e-6  # transformers gives these norms their default, and not the config's.


def deepseek_v3(model: Blueprint) -> Decoder:
    """Also GLM-4.7-Flash."""
    layers = []
    for index, scope in model.layers():
        mixer = _latent_attention(model, scope / "self_attn")
        layers.append(model.layer(scope, mixer, _feed_forward(model, scope / "mlp", index)))
    return _decoder(model, layers)


def glm4_moe(model: Blueprint) -> Decoder:
    config, rope, layers = model.config, model.rope(partial=True), []
    for index, scope in model.layers():
        mixer = model.attention(
            scope / "self_attn",
            model.heads(rope),
            bias=config.attention_bias,
            output_bias=False,
            head_norms=HEAD_NORMS if config.use_qk_norm else (),
        )
        layers.append(model.layer(scope, mixer, _feed_forward(model, scope / "mlp", index)))
    return _decoder(model, layers)


def glm4(model: Blueprint) -> Decoder:
    config, rope, layers = model.config, model.rope(partial=True), []
    for _, scope in model.layers():
        attention, mlp, heads = scope / "self_attn", scope / "mlp", model.heads(rope)
        projections = model.projections(attention, heads, config.attention_bias)
        for role in ("queries", "keys"):
            rows = torch.arange(projections[role].weight.shape[0]).view(-1, heads.size)
            rotated = rows[:, : 2 * len(rope.frequencies)]
            rotated.copy_(pairs_to_halves(rotated))
            projections[role] = projections[role].take(rows.flatten())
        mixer = model.attention(attention, heads, projections=projections)
        block = model.fused_mlp(mlp / "gate_up_proj", mlp / "down_proj", config.intermediate_size)
        names = "input", "post_self_attn", "post_attention", "post_mlp"
        norms = [model.norm(scope / f"{name}_layernorm") for name in names]
        layers.append(Layer(Normed(norms[0], mixer, norms[1]), [Normed(norms[2], block, norms[3])]))
    return model.decoder(layers)


def grouped_experts(model: Blueprint, scope: Scope, mlp: MLP) -> Experts:
    """DeepSeek-V3's router, which Nemotron has too."""
    config = model.config
    config.expect(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    routing = Routing(
        config.n_routed_experts,
        config.num_experts_per_tok,
        sigmoid=True,
        normalized=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        chosen_groups=config.topk_group,
    )
    bias = scope.tensor("gate.e_score_correction_bias", routing.experts)
    router = model.linear(scope / "gate", routing.experts)
    return model.experts(routing, router, mlp, choice_bias=bias)


def _feed_forward(model: Blueprint, scope: Scope, index: int) -> Block:
    config = model.config
    config.ignore("intermediate_size")  # No layer may need it.
    kinds, dense_layers = config.get("mlp_layer_types"), config.get("first_k_dense_replace", 0)
    if kinds[index] != "sparse" if kinds else index < dense_layers:
        return model.mlp(scope)
    size = config.moe_intermediate_size
    mlp = model.expert_mlp(scope / "experts", config.n_routed_experts, size)
    experts = grouped_experts(model, scope, mlp)
    if not config.n_shared_experts:
        return experts
    return Sum([experts, model.mlp(scope / "shared_experts", size * config.n_shared_experts)])


def _latent_attention(model: Blueprint, scope: Scope) -> LatentAttention:
    config = model.config
    count, bias, rank = config.num_attention_heads, config.attention_bias, config.kv_lora_rank
    plain, turned, value_size = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    size, query_rank = plain + turned, config.q_lora_rank
    config.expect(qk_head_dim=size, head_dim=turned, num_key_value_heads=count)
    if rank % 2:
        raise Unsupported(f"its latent has the odd size {rank}")
    scale = size**-0.5 * _yarn_magnitude(config.rope_parameters) ** 2
    rope = read_rope(config, turned)
    heads = model.heads(rope, kv=1, size=turned, value_size=rank, scale=scale, latent=True)
    paired = pairs_to_halves if config.rope_interleave else torch.clone

    name = "q_b_proj" if query_rank else "q_proj"
    rows = torch.arange(count * size).view(count, size)
    order = torch.cat([paired(rows[:, plain:]).flatten(), rows[:, :plain].flatten()])
    queries = model.linear(scope / name, count * size, query_rank or model.width).take(order)
    first = model.linear(scope / "q_a_proj", query_rank, bias=bias) if query_rank else queries

    order = torch.cat([torch.arange(rank), paired(torch.arange(rank, rank + turned))])
    latent = model.linear(scope / "kv_a_proj_with_mqa", rank + turned, bias=bias).take(order)
    rows = torch.arange(count * (plain + value_size)).view(count, -1)
    kv = scope.tensor("kv_b_proj.weight", rows.numel(), rank)
    keys, values = kv.take(rows[:, :plain].flatten()), kv.take(rows[:, plain:].flatten())

    def norm(name: str, width: int) -> Norm:
        return Norm(scope.tensor(f"{name}.weight", width), LATENT_EPSILON)

    return LatentAttention(
        heads,
        compress=fuse([first, latent]),
        query_norm=norm("q_a_layernorm", query_rank) if query_rank else None,
        expand_queries=queries if query_rank else None,
        kv_norm=norm("kv_a_layernorm", rank),
        absorb_keys=Linear(keys.transposed(count), heads=count),
        expand_values=Linear(values, heads=count),
        output=model.output(scope / "o_proj", count * value_size, bias),
    )


def _yarn_magnitude(rope: dict) -> float:
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return 1.0
    return float(0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1)


def _decoder(model: Blueprint, layers: list[Layer]) -> Decoder:
    """A draft head is stored as further layers."""
    drafts = range(len(layers), len(layers) + model.config.get("num_nextn_predict_layers", 0))
    return model.decoder(layers, unused=rf"layers\.({'|'.join(map(str, drafts))})\.")
