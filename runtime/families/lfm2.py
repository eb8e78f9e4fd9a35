"""LFM2, whose mixers are short convolutions and attention."""

import math
from dataclasses import replace

from runtime.decoder import Decoder
from runtime.families.blueprint import Blueprint
from runtime.layers.parameters import Vectors
from runtime.layers.recurrent import ShortConvolution
from runtime.layers.residual import Block, Layer, Normed
from runtime.weights.scope import Scope


def lfm2(model: Blueprint) -> Decoder:
    model = replace(model, epsilon_field="norm_eps")
    config, rope, layers = model.config, model.rope(), []
    config.expect(block_dim=model.width, conv_dim=model.width, conv_dim_out=model.width)
    config.expect(block_norm_eps=model.epsilon, num_heads=config.num_attention_heads)
    config.expect(block_use_swiglu=True, use_pos_enc=True)
    config.ignore("full_attn_idxs", "block_ff_dim", "tie_embedding", "theta")
    for index, scope in model.layers():
        mixer: Block = _convolution(model, scope / "conv")
        if model.layer_type(index, "conv", "full_attention") == "full_attention":
            norms = "q_layernorm", "k_layernorm"
            mixer = model.attention(
                scope / "self_attn", model.heads(rope), head_norms=norms, output="out_proj"
            )
        mlp = Normed(model.norm(scope / "ffn_norm"), model.mlp(scope / "mlp", _mlp_size(model)))
        layers.append(Layer(Normed(model.norm(scope / "operator_norm"), mixer), [mlp]))
    return model.decoder(layers, final_norm="embedding_norm")


def _convolution(model: Blueprint, scope: Scope) -> ShortConvolution:
    width, bias = model.width, model.config.conv_bias
    return ShortConvolution(
        model.linear(scope / "in_proj", 3 * width, bias=bias),
        Vectors(model.filters(scope / "conv", width, model.config.conv_L_cache, bias)),
        model.output(scope / "out_proj", width, bias),
    )


def _mlp_size(model: Blueprint) -> int:
    config = model.config
    size: int = config.intermediate_size
    multiplier, unit = config.block_ffn_dim_multiplier, config.block_multiple_of
    if not config.block_auto_adjust_ff_dim:
        return size
    size = 2 * size // 3
    return size if multiplier is None else int(unit * math.ceil(int(multiplier * size) / unit))
