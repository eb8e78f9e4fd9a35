"""Gemma 3 and 4, which have a norm on both sides of every block."""

from dataclasses import replace

import torch

from runtime.decoder import Decoder
from runtime.families.blueprint import HEAD_NORMS, Blueprint
from runtime.families.fields import Unsupported
from runtime.families.rope import read_rope
from runtime.geometry import Heads, Routing
from runtime.layers.attention import Attention
from runtime.layers.feed_forward import Embedding, PerLayerInput
from runtime.layers.linear import Linear
from runtime.layers.parameters import Norm, Scalar, Vectors
from runtime.layers.residual import Block, Layer, Normed, Sum
from runtime.weights.lazy import constant
from runtime.weights.scope import Scope


def gemma3(model: Blueprint) -> Decoder:
    model = replace(model, activation_field="hidden_activation", norm_offset=1)
    config, layers = model.config, []
    config.ignore("sliding_window_pattern", "rope_local_base_freq")
    for index, scope in model.layers():
        window, scale = model.window(index), config.query_pre_attn_scalar**-0.5
        heads = model.heads(model.rope(kind=config.layer_types[index]), window=window, scale=scale)
        mixer = model.attention(
            scope / "self_attn", heads, bias=config.attention_bias, head_norms=HEAD_NORMS
        )
        layers.append(Layer(_mixer(model, scope, mixer), [_dense(model, scope)]))
    model.embedding.scale = model.width**0.5
    return model.decoder(layers, softcap=config.final_logit_softcapping or 0)


def gemma4(model: Blueprint) -> Decoder:
    model = replace(model, activation_field="hidden_activation")
    config, layers = model.config, []
    config.expect(use_bidirectional_attention="vision")
    config.ignore("head_dim", "num_key_value_heads", "vocab_size_per_layer_input")
    for overrides in config.config.to_dict().get("per_layer_config", {}).values():
        if unknown := overrides.keys() - {"head_dim", "num_key_value_heads"}:
            raise Unsupported(f"its layers differ in {min(unknown)}")
    model.embedding.scale = model.width**0.5
    first_borrower = config.num_hidden_layers - config.num_kv_shared_layers
    lenders: dict[str, Heads] = {}  # the last layer of each type that has keys of its own
    extras = _per_layer_inputs(model)
    for index, scope in model.layers():
        kind, borrows = config.layer_types[index], index >= first_borrower
        if borrows and kind not in lenders:
            raise Unsupported("it reads another model's keys and values")
        mixer = _attention(model, scope / "self_attn", index, lenders[kind] if borrows else None)
        if not borrows:
            lenders[kind] = mixer.heads
        size = config.intermediate_size * (2 if config.use_double_wide_mlp and borrows else 1)
        block = (_with_experts if config.enable_moe_block else _dense)(model, scope, size)
        scale = Scalar(scope.tensor("layer_scalar", 1))
        layers.append(
            Layer(_mixer(model, scope, mixer), [block, *extras[index : index + 1]], scale)
        )
    # Checkpoints keep key and value tensors for layers that borrow theirs.
    borrowers = "|".join(map(str, range(first_borrower, config.num_hidden_layers)))
    unused = rf"layers\.({borrowers})\.self_attn\.[kv]_"
    return model.decoder(layers, softcap=config.final_logit_softcapping or 0, unused=unused)


def _mixer(model: Blueprint, scope: Scope, attention: Attention) -> Normed:
    after = model.norm(scope / "post_attention_layernorm")
    return Normed(model.norm(scope / "input_layernorm"), attention, after)


def _dense(model: Blueprint, scope: Scope, size: int | None = None, suffix: str = "") -> Normed:
    before = model.norm(scope / "pre_feedforward_layernorm")
    after = model.norm(scope / f"post_feedforward_layernorm{suffix}")
    return Normed(before, model.mlp(scope / "mlp", size), after)


def _attention(model: Blueprint, scope: Scope, index: int, lender: Heads | None) -> Attention:
    config, window = model.config, model.window(index)
    own, bias = config.per_layer_config[index], config.attention_bias
    rope = read_rope(config, own.head_dim, kind=config.layer_types[index], config=own)
    heads = model.heads(
        rope,
        size=own.head_dim,
        kv=own.num_key_value_heads,
        scale=1.0,
        window=window,
        borrows=lender,
    )
    projections = model.projections(scope, heads, bias)
    if config.attention_k_eq_v and not window:
        del projections["values"]
    if lender:
        queries = {"queries": projections["queries"]}
        return model.attention(scope, heads, bias=bias, head_norms=["q_norm"], projections=queries)
    norms = [model.norm(scope / name, heads.size).weight for name in HEAD_NORMS]
    attention = model.attention(scope, heads, bias=bias, projections=projections)
    return replace(attention, head_norms=Vectors([*norms, constant(1, heads.size)]))


def _with_experts(model: Blueprint, scope: Scope, dense_size: int) -> Normed:
    config, router = model.config, scope / "router"
    count = config.num_experts
    experts = model.experts(
        Routing(count, config.top_k_experts),
        model.linear(router / "proj", count),
        model.expert_mlp(scope / "experts", count, config.moe_intermediate_size),
        factors=router.tensor("per_expert_scale", count),
    )
    scales = router.tensor("scale", model.width).map(lambda stored: stored * model.width**-0.5)
    experts.router_norm = Norm(scales, model.epsilon)
    experts.before = model.norm(scope / "pre_feedforward_layernorm_2")
    routed = Normed(None, experts, model.norm(scope / "post_feedforward_layernorm_2"))
    both = Sum([_dense(model, scope, dense_size, suffix="_1"), routed])
    return Normed(None, both, model.norm(scope / "post_feedforward_layernorm"))


def _per_layer_inputs(model: Blueprint) -> list[Block]:
    config, root = model.config, model.root / "model"
    if not (size := config.hidden_size_per_layer_input):
        return []
    config.expect(vocab_size_per_layer_input=config.vocab_size)
    total = config.num_hidden_layers * size
    table = model.table("embed_tokens_per_layer", config.vocab_size, total)
    projections = model.linear(root / "per_layer_model_projection", total).weight
    norm = model.norm(root / "per_layer_projection_norm", size)
    blocks: list[Block] = []
    for index, scope in model.layers():
        own = range(index * size, (index + 1) * size)
        block = PerLayerInput(
            embedding=model.embedding,
            projection=Linear(projections.take(torch.tensor(own)), scale=model.width**-0.5),
            projection_norm=norm,
            own_embedding=Embedding(table, own, size**0.5),
            gate=model.linear(scope / "per_layer_input_gate", size),
            activation=model.activation,
            output=model.output(scope / "per_layer_projection", size),
        )
        blocks.append(Normed(None, block, model.norm(scope / "post_per_layer_input_norm")))
    return blocks
