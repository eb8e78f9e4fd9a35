"""Activation functions on vectors. `formulas.activate` is their reference."""

import numpy as np

from runtime.cpu.machine import kernel
from runtime.cpu.vectors import LOG2_E, Vector, exp2, maximum, splat
from runtime.geometry import Activation, Function

_GELU_SLOPE = 2 * np.sqrt(2 / np.pi)


@kernel
def _times_sigmoid(factor: Vector, x: Vector) -> Vector:
    exponent = maximum(splat(-120.0), x * splat(LOG2_E))
    return factor / (splat(1.0) + exp2(splat(0.0) - exponent))


@kernel
def tanh(x: Vector) -> Vector:
    return _times_sigmoid(splat(2.0), x + x) - splat(1.0)


@kernel
def _minimum(limit: float, x: Vector) -> Vector:
    return splat(0.0) - maximum(splat(-limit), splat(0.0) - x)


@kernel
def activate(activation: Activation, x: Vector, times: Vector) -> Vector:
    function, limit = activation.function, activation.limit
    if function == Function.SILU:
        x = _times_sigmoid(x, x)
    elif function == Function.GELU:
        x = _times_sigmoid(x, splat(_GELU_SLOPE) * (x + splat(0.044715) * x * x * x))
    elif function == Function.SIGMOID:
        x = _times_sigmoid(splat(1.0), x)
    elif function == Function.SQUARED_RELU:
        x = maximum(splat(0.0), x) * x
    elif function == Function.SOFTCAP:
        x = tanh(x / splat(limit)) * splat(limit)
    elif function == Function.CLAMPED_SWIGLU:
        x = _minimum(limit, x)
        x = _times_sigmoid(x, x * splat(activation.alpha))
        times = maximum(splat(-limit), _minimum(limit, times)) + splat(1.0)
    return x * times
