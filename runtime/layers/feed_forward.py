"""Blocks that look at one token at a time."""

from dataclasses import dataclass

from runtime.geometry import SIGMOID, Activation, Routing
from runtime.layers.linear import Linear
from runtime.layers.parameters import Norm, Vectors
from runtime.layers.residual import Block
from runtime.operations import Operations, Routes, Rows


@dataclass(eq=False)
class MLP:
    up: Linear  # It is gated, unless there is an `activation`.
    down: Linear
    activation: Activation | None = None

    def __call__(
        self, ops: Operations, x: Rows, add_to: Rows = None, routes: Routes = None
    ) -> Rows:
        inner = self.up(ops, x, routes=routes)
        if self.activation:
            inner = ops.activate(inner, self.activation)
        return self.down(ops, inner, add_to, routes)


@dataclass(eq=False)
class Experts:
    routing: Routing
    router: Linear
    parameters: Vectors  # see `Operations.choose`
    experts: MLP
    router_norm: Norm | None = None
    before: Norm | Linear | None = None  # for the experts' input, which the router does not share
    after: Linear | None = None

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        seen = self.router_norm(ops, x) if self.router_norm else x
        choices, weights = ops.choose(
            seen, self.router.matrix, self.routing, self.parameters.tensor
        )
        routes = ops.group(choices, self.routing.experts)
        results = self.experts(ops, self.before(ops, x) if self.before else x, routes=routes)
        if self.after:
            return self.after(ops, ops.combine(results, weights, routes), add_to)
        return ops.combine(results, weights, routes, add_to)


@dataclass(eq=False)
class Gated:
    """A block that each token scales by a gate of its own, as Qwen's shared expert is."""

    gate: Linear
    block: Block

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        return ops.activate(self.gate(ops, x), SIGMOID, times=self.block(ops, x), add_to=add_to)


@dataclass(eq=False)
class Embedding:
    table: Linear
    columns: range
    scale: float = 1.0

    def __call__(self, ops: Operations, add_to: Rows = None) -> Rows:
        return ops.embed(self.table.matrix, self.columns, self.scale, add_to)


@dataclass(eq=False)
class PerLayerInput:
    """Gemma 4's small sizes feed the token in again at every layer."""

    embedding: Embedding  # the model's main one
    projection: Linear
    projection_norm: Norm
    own_embedding: Embedding
    gate: Linear
    activation: Activation
    output: Linear

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        projected = self.projection(ops, self.embedding(ops))
        token = self.own_embedding(ops, self.projection_norm(ops, projected, in_place=True))
        inner = ops.activate(self.gate(ops, x), self.activation, times=token, scale=2**-0.5)
        return self.output(ops, inner, add_to)
