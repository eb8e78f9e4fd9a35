"""The decoder that every tuned family is: an embedding, a list of layers and a head."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.batch import MOST_REVOCABLE, Span, flatten
from runtime.errors import LoadError
from runtime.geometry import (
    IDENTITY,
    Activation,
    Convolution,
    Function,
    Geometry,
    Heads,
    Recurrence,
)
from runtime.layers.feed_forward import Embedding, Experts
from runtime.layers.linear import Linear
from runtime.layers.parameters import Norm, Scalar, Vectors, find
from runtime.layers.residual import Layer
from runtime.network import SAMPLE_ROWS, Network
from runtime.operations import Operations, Precision, Rows
from runtime.weights.lazy import Lazy, equal
from runtime.weights.source import Weights

HEAD = "lm_head.weight"


@dataclass(eq=False)
class Decoder:
    embedding: Embedding
    layers: Sequence[Layer]
    final_norm: Norm
    head: Linear
    softcap: float = 0.0  # of the logits
    query_scale: Callable[[Tensor], Tensor] | None = None
    unused: str | None = None  # a pattern for tensors that checkpoints have and decoding does not

    def __call__(self, ops: Operations) -> Rows:
        """Logits, [outputs, vocabulary]."""
        hidden = self.embedding(ops)
        last_mixer = [layer for layer in self.layers if layer.mixer][-1]
        for layer in self.layers:
            if layer.mixer:
                hidden = layer.mixer(ops, hidden, add_to=hidden)
            if layer is last_mixer:
                hidden = ops.keep_outputs(hidden)
            for block in layer.feed_forwards:
                hidden = block(ops, hidden, add_to=hidden)
            if layer.scale:
                hidden = ops.activate(hidden, IDENTITY, scale=layer.scale.value, in_place=True)
        logits = self.head(ops, self.final_norm(ops, hidden))
        if self.softcap:
            return ops.activate(logits, Activation(Function.SOFTCAP, self.softcap), in_place=True)
        return logits


class TunedNetwork(Network):
    most_revocable = MOST_REVOCABLE

    def __init__(self, decoder: Decoder, weights: Weights, tied: bool) -> None:
        """If the head is `tied`, it is the embedding, unless the checkpoint has another."""
        self._decoder = decoder
        self._weights = weights
        self._tied = tied
        self.format = weights.format
        routing = next((block.routing for block in find(decoder, Experts)), None)
        self.geometry = Geometry(
            tuple(find(decoder, Heads)),
            tuple(find(decoder, Convolution)),
            tuple(find(decoder, Recurrence)),
            routing,
            decoder.query_scale,
        )
        self.vocab_size = decoder.head.weight.shape[0]
        self.head_parameters = decoder.head.parameters
        tables = {embedding.table for embedding in find(decoder, Embedding)}
        linears = [linear for linear in find(decoder.layers, Linear) if linear not in tables]
        self.expert_parameters = sum(each.parameters for each in linears if each.experts > 1)
        self.row_parameters = sum(each.parameters for each in linears if each.experts == 1)
        if routing:
            self.row_parameters += self.expert_parameters * routing.chosen // routing.experts

    def packed_samples(self, precision: Precision) -> list[Lazy]:
        weights = [weight for each in self._linears() for weight in each.stored(precision)]
        by_layout = {weight.layout: weight for weight in reversed(weights) if weight.layout}
        return [each.take(torch.arange(each.shape[0])[:SAMPLE_ROWS]) for each in by_layout.values()]

    def weight_bytes(self, precision: Precision) -> int:
        return sum(linear.nbytes(precision) for linear in self._linears())

    def download(self) -> None:
        self._weights.download()

    def load(self, ops: Operations) -> None:
        self._ops = ops
        self.download()
        head, table = self._decoder.head, self._decoder.embedding.table
        # As in transformers, a head that is stored and differs overrides tie_word_embeddings.
        shared = self._tied and (not self._weights.shape(HEAD) or equal(head.weight, table.weight))
        parts: list[Linear | Norm | Vectors | Scalar]
        parts = find(self._decoder, (Linear, Norm, Vectors, Scalar))
        for part in parts:
            if part is head and shared:
                head.share(table)
            else:
                part.load(ops)
        unused = self._decoder.unused
        left = [name for name in self._weights.finish() if not (unused and re.search(unused, name))]
        if left:  # We would leave out a part of the model.
            raise LoadError(
                f"The checkpoint has a tensor {left[0]} that its config.json does not describe. "
                "Check that the files belong together."
            )

    def _linears(self) -> list[Linear]:
        """Those that have weights of their own."""
        has_head = not self._tied or self._weights.shape(HEAD)
        linears = find(self._decoder, Linear)
        return [each for each in linears if has_head or each is not self._decoder.head]

    def runner(self) -> Callable[[Sequence[Span]], Tensor]:
        run = self._ops.runner(lambda: self._decoder(self._ops))
        return lambda spans: run(flatten(spans))

    def slot_bytes(self, ops: Operations) -> int:
        return ops.slot_bytes

    def copy_state(self, source: int, target: int) -> None:
        self._ops.copy_state(source, target)
