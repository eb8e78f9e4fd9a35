"""The Mamba-2 mixer, as Granite and Nemotron both store it."""

import math

import torch

from runtime.families.blueprint import Blueprint
from runtime.families.fields import Unsupported
from runtime.geometry import Recurrence
from runtime.layers.parameters import Norm, Vectors
from runtime.layers.recurrent import LinearAttention
from runtime.weights.scope import Scope


def mamba2(
    model: Blueprint, scope: Scope, recurrence: Recurrence, taps: int, conv_bias: bool, bias: bool
) -> LinearAttention:
    if tuple(model.config.time_step_limit) != (0, math.inf):
        raise Unsupported("it limits Mamba's time step")
    keys, _, inner, heads = recurrence.widths
    channels = inner + 2 * keys
    widths = [inner, inner, keys, keys, heads]
    gates, x, b, c, steps = torch.arange(sum(widths)).split(widths)
    projection = model.linear(scope / "in_proj", sum(widths), bias=bias)
    filters = model.filters(scope / "conv1d", channels, taps, conv_bias)
    convolved = torch.cat([c, b, x])
    rates = model.decay_rates(scope, heads)
    return LinearAttention(
        recurrence,
        projection.take(torch.cat([convolved, steps, gates])),
        Vectors([row.take(convolved - inner) for row in filters]),
        Vectors([rates, scope.tensor("dt_bias", heads), scope.tensor("D", heads)]),
        Norm(scope.tensor("norm.weight", inner), model.epsilon, groups=recurrence.key_heads),
        model.output(scope / "out_proj", inner, bias),
    )
