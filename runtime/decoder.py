"""The Llama-shaped decoder, written once over `Operations`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.architecture import Architecture
from runtime.batch import Span, flatten
from runtime.checkpoint import Weights
from runtime.errors import LoadError
from runtime.network import Network
from runtime.operations import Matrix, Operations


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Matrix
    head_norms: Tensor | None  # [2, head_size], for queries and keys
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Decoder(torch.nn.Module):
    def __init__(self, model: Architecture, ops: Operations, weights: Weights) -> None:
        super().__init__()
        self.ops = ops
        self.width = model.hidden_size
        table = model.vocab_size, model.hidden_size
        embedding = head = weights.read("model.embed_tokens.weight", *table)
        # As in transformers, a head that is stored and differs overrides tie_word_embeddings.
        if "lm_head.weight" in weights or not model.tied_embeddings:
            head = weights.read("lm_head.weight", *table)
        self.embedding = ops.matrix(embedding, exact=True)
        shared = not ops.int8 and (head is embedding or torch.equal(head, embedding))
        self.head = self.embedding if shared else ops.matrix(head)
        self.layers = [
            _read_layer(model, ops, weights, i) for i in range(len(model.geometry.layers))
        ]
        self.final_norm = ops.vector(weights.read("model.norm.weight", model.hidden_size))
        if left := weights.unread():  # it would be part of the model that we leave out
            raise LoadError(
                f"The checkpoint has a tensor {left[0]} that its config.json does not describe. "
                "Check that the files belong together."
            )

    def forward(self) -> Tensor:
        """Logits, [outputs, vocabulary]."""
        ops = self.ops
        hidden = ops.embed(self.embedding, self.width)
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.norm(hidden, layer.attention_norm), layer.qkv)
            mixed = ops.attend(ops.rotate_and_store(qkv, index, layer.head_norms), index)
            if layer is self.layers[-1]:  # every key and value is stored by now
                mixed, hidden = ops.keep_outputs(mixed), ops.keep_outputs(hidden)
            hidden = ops.linear(mixed, layer.output, add_to=hidden)
            inner = ops.gated(ops.norm(hidden, layer.mlp_norm), layer.gate_up)
            hidden = ops.linear(inner, layer.down, add_to=hidden)
        return ops.linear(ops.norm(hidden, self.final_norm), self.head)


class FusedNetwork(Network):
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.architecture = architecture
        self.geometry = architecture.geometry
        self.vocab_size = architecture.vocab_size
        self.head_parameters = architecture.vocab_size * architecture.hidden_size
        self.row_parameters = architecture.layer_parameters
        self._weights = weights

    def weight_bytes(self, ops: Operations) -> int:
        shared = self.architecture.tied_embeddings and not ops.int8
        linears = self.row_parameters + self.head_parameters * (not shared)
        size = ops.dtype.itemsize
        return linears * (1 if ops.int8 else size) + self.head_parameters * size

    def load(self, ops: Operations) -> None:
        self._decoder = Decoder(self.architecture, ops, self._weights)

    def runner(self) -> Callable[[Sequence[Span]], Tensor]:
        run = self._decoder.ops.runner(self._decoder)
        return lambda spans: run(flatten(spans))


def _read_layer(model: Architecture, ops: Operations, weights: Weights, index: int) -> Layer:
    heads = model.geometry.layers[index]
    hidden, mlp = model.hidden_size, model.mlp_size
    queries, keys = heads.queries * heads.size, heads.kv * heads.size

    def read(name: str, *shape: int) -> Tensor:
        return weights.read(f"model.layers.{index}.{name}", *shape)

    def stack(parts: dict[str, int], inputs: int, biased: bool) -> tuple[Tensor, Tensor | None]:
        weight = torch.cat([read(f"{name}.weight", n, inputs) for name, n in parts.items()])
        if not biased:
            return weight, None
        return weight, torch.cat([read(f"{name}.bias", n) for name, n in parts.items()])

    head_norms = None
    if model.head_norms:
        pair = [read(f"self_attn.{side}_norm.weight", heads.size) for side in "qk"]
        head_norms = ops.vector(torch.stack(pair))
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    gate_up = {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}
    return Layer(
        attention_norm=ops.vector(read("input_layernorm.weight", hidden)),
        qkv=ops.matrix(*stack(qkv, hidden, model.attention_bias)),
        head_norms=head_norms,
        output=ops.matrix(*stack({"self_attn.o_proj": hidden}, queries, model.output_bias)),
        mlp_norm=ops.vector(read("post_attention_layernorm.weight", hidden)),
        gate_up=ops.gated_matrix(*stack(gate_up, hidden, model.mlp_bias)),
        down=ops.matrix(*stack({"mlp.down_proj": hidden}, mlp, model.mlp_bias)),
    )
