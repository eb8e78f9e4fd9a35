"""gpt-oss: attention with sinks, and experts with biases."""

import torch

from runtime.decoder import Decoder
from runtime.families.blueprint import Blueprint
from runtime.geometry import Activation, Function, Routing
from runtime.layers.feed_forward import MLP
from runtime.layers.linear import Linear
from runtime.weights.scope import Scope


def gpt_oss(model: Blueprint) -> Decoder:
    config, rope, layers = model.config, model.rope(), []
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)
    config.expect(experts_per_token=routing.chosen)
    for index, scope in model.layers():
        heads = model.heads(rope, window=model.window(index), sinks=True)
        mixer = model.attention(scope / "self_attn", heads, bias=config.attention_bias)
        router = model.linear(scope / "mlp.router", routing.experts, bias=True)
        experts = model.experts(routing, router, _mlp(model, scope / "mlp.experts"))
        layers.append(model.layer(scope, mixer, experts))
    return model.decoder(layers)


def _mlp(model: Blueprint, scope: Scope) -> MLP:
    config = model.config
    count, size = config.num_local_experts, config.intermediate_size

    def stacked(name: str, outputs: int, inputs: int, gate: Activation | None = None) -> Linear:
        weight = scope.stacked(name, count, outputs, inputs, transposed=True)
        return Linear(
            weight, scope.stacked(f"{name}_bias", count, outputs), gate=gate, experts=count
        )

    gate = Activation(Function.CLAMPED_SWIGLU, config.swiglu_limit, config.swiglu_alpha)
    # Each row of the gate is stored beside the row that it multiplies.
    halves = torch.arange(count * size * 2).view(count, size, 2).mT.flatten()
    up = stacked("gate_up_proj", 2 * size, model.width, gate).take(halves)
    return MLP(up, stacked("down_proj", model.width, size))
