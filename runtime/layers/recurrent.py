"""Mixers that carry a state from token to token."""

from dataclasses import dataclass

from runtime.geometry import IDENTITY, SILU, Convolution, Recurrence
from runtime.layers.linear import Linear
from runtime.layers.parameters import Norm, Vectors
from runtime.operations import Operations, Rows


@dataclass(eq=False)
class LinearAttention:
    """A gated delta net, or Mamba-2, whose C, B and x are the queries, keys and values."""

    recurrence: Recurrence
    projection: Linear  # to a row of the recurrence's input, and then the output's gates
    filters: Vectors  # see `Operations.convolve`
    parameters: Vectors  # see `Operations.recur`
    norm: Norm
    output: Linear

    def __post_init__(self) -> None:
        *convolved, passed = self.recurrence.widths
        self._convolution = Convolution(sum(convolved), len(self.filters.rows) - 1, SILU, passed)

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        widths = self.recurrence.widths
        inputs, gates = ops.split(self.projection(ops, x), (sum(widths), widths[2]))
        inputs = ops.convolve(inputs, self._convolution, self.filters.tensor)
        mixed = ops.recur(inputs, self.recurrence, self.parameters.tensor)
        if self.recurrence.delta_rule:
            mixed = ops.activate(gates, SILU, times=self.norm(ops, mixed, in_place=True))
        else:
            mixed = self.norm(ops, ops.activate(gates, SILU, times=mixed, in_place=True))
        return self.output(ops, mixed, add_to)


@dataclass(eq=False)
class ShortConvolution:
    """LFM2's mixer: a convolution between two gates."""

    projection: Linear  # to the gate before, the gate after, and the values
    filters: Vectors
    output: Linear

    def __post_init__(self) -> None:
        self._convolution = Convolution(self.output.weight.shape[1], len(self.filters.rows) - 1)

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        before, after, values = ops.split(self.projection(ops, x), [self._convolution.channels] * 3)
        values = ops.activate(before, IDENTITY, times=values, in_place=True)
        values = ops.convolve(values, self._convolution, self.filters.tensor)
        return self.output(ops, ops.activate(after, IDENTITY, times=values), add_to)
