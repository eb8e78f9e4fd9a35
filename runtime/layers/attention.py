"""Mixers that attend over paged keys and values."""

from dataclasses import dataclass

from runtime.geometry import SIGMOID, Heads
from runtime.layers.linear import Linear, fuse
from runtime.layers.parameters import Norm, Vectors
from runtime.operations import HeadNorms, Operations, Rows


@dataclass(eq=False)
class Attention:
    heads: Heads
    projections: dict[str, Linear]  # "queries", and any of "keys", "values" and "gates"
    output: Linear
    head_norms: Vectors | None = None  # for queries, keys and values, or the first of those
    epsilon: float = 0.0  # of the head norms
    query_norm: Norm | None = None  # over all heads at once
    key_norm: Norm | None = None
    sinks: Vectors | None = None

    def __post_init__(self) -> None:
        self._widths = {role: part.weight.shape[0] for role, part in self.projections.items()}
        self._fused = fuse(list(self.projections.values()))

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        columns = ops.split(self._fused(ops, x), list(self._widths.values()))
        parts = dict(zip(self._widths, columns, strict=True))
        queries, keys = parts["queries"], parts.get("keys")
        if self.query_norm and self.key_norm:
            self.query_norm(ops, queries, in_place=True)
            self.key_norm(ops, keys, in_place=True)
        norms = HeadNorms(self.head_norms.tensor, self.epsilon) if self.head_norms else None
        # Without a projection of their own, the values are the keys before their norm and rope.
        values = parts.get("values", keys)
        queries = ops.rotate_and_store(self.heads, queries, keys, values, norms=norms)
        mixed = ops.attend(self.heads, queries, self.sinks.tensor[0] if self.sinks else None)
        if "gates" in parts:
            mixed = ops.activate(parts["gates"], SIGMOID, times=mixed)
        return self.output(ops, mixed, add_to)


@dataclass(eq=False)
class LatentAttention:
    """DeepSeek's multi-head latent attention, in its absorbed form.

    A head's key and value are linear in a latent that all heads share. So the key's matrix is
    applied to the query, and the value's to the result, and all heads attend to the latent itself.
    """

    heads: Heads  # Their key is the rotated part that all heads share, and their value the latent.
    compress: Linear  # to the queries or their latent, the kv latent, and that key
    query_norm: Norm | None
    expand_queries: Linear | None  # Queries are every head's rotated part, and then their rest.
    kv_norm: Norm
    absorb_keys: Linear  # by head, from the rest of a query to the latent's space
    expand_values: Linear  # by head, from that space to a value
    output: Linear

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        heads = self.heads
        query_width = self.compress.weight.shape[0] - heads.score_size
        widths = query_width, heads.value_size, heads.size
        queries, latent, key = ops.split(self.compress(ops, x), widths)
        if self.query_norm and self.expand_queries:
            queries = self.expand_queries(ops, self.query_norm(ops, queries))
        sizes = heads.size, self.absorb_keys.weight.shape[1]
        rotated, rest = ops.split(queries, [heads.queries * size for size in sizes])
        self.kv_norm(ops, latent, in_place=True)
        rotated = ops.rotate_and_store(heads, rotated, key, latent)
        mixed = ops.attend(heads, rotated, latent_queries=self.absorb_keys(ops, rest))
        return self.output(ops, self.expand_values(ops, mixed), add_to)
