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
    """DeepSeek's multi-head latent attention. Its keys and values are cached expanded."""

    heads: Heads
    compress: Linear  # to the queries or their latent, the kv latent, and the rotated key
    widths: tuple[int, int, int]  # of those three
    query_norm: Norm | None
    expand_queries: Linear | None
    kv_norm: Norm
    expand_kv: Linear  # to the unrotated part of every head's key, then every head's value
    output: Linear

    def __call__(self, ops: Operations, x: Rows, add_to: Rows = None) -> Rows:
        heads = self.heads
        queries, latent, rotated_key = ops.split(self.compress(ops, x), self.widths)
        if self.query_norm and self.expand_queries:
            queries = self.expand_queries(ops, self.query_norm(ops, queries))
        widths = heads.kv * (heads.size - self.widths[2]), heads.kv * heads.value_size
        keys, values = ops.split(self.expand_kv(ops, self.kv_norm(ops, latent)), widths)
        queries = ops.rotate_and_store(heads, queries, keys, values, common_key=rotated_key)
        return self.output(ops, ops.attend(heads, queries), add_to)
