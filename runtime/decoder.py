"""The Llama-shaped decoder, written once over `Operations`."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.checkpoint import Weights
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
    def __init__(self, ops: Operations, weights: Weights) -> None:
        super().__init__()
        model = ops.architecture
        table = model.vocab_size, model.hidden_size
        self.ops = ops
        embedding = weights.read("model.embed_tokens.weight", *table)
        self.embedding = self.head = ops.matrix(embedding)
        # As in transformers, a head that is stored and differs overrides tie_word_embeddings.
        if "lm_head.weight" in weights or not model.tied_embeddings:
            head = weights.read("lm_head.weight", *table)
            if not torch.equal(head, embedding):
                self.head = ops.matrix(head)
        self.layers = [_read_layer(ops, weights, index) for index in range(model.layers)]
        self.final_norm = ops.vector(weights.read("model.norm.weight", model.hidden_size))
        weights.refuse_leftovers()

    def forward(self) -> Tensor:
        """Logits, [outputs, vocabulary]."""
        ops = self.ops
        hidden = ops.embed(self.embedding)
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.norm(hidden, layer.attention_norm), layer.qkv)
            mixed = ops.attend(ops.rotate_and_store(qkv, index, layer.head_norms), index)
            if layer is self.layers[-1]:  # every key and value is stored by now
                mixed, hidden = ops.keep_outputs(mixed), ops.keep_outputs(hidden)
            hidden = ops.linear(mixed, layer.output, add_to=hidden)
            inner = ops.gated(ops.norm(hidden, layer.mlp_norm), layer.gate_up)
            hidden = ops.linear(inner, layer.down, add_to=hidden)
        return ops.linear(ops.norm(hidden, self.final_norm), self.head)


def _read_layer(ops: Operations, weights: Weights, index: int) -> Layer:
    model = ops.architecture
    hidden, mlp = model.hidden_size, model.mlp_size
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size

    def read(name: str, *shape: int) -> Tensor:
        return weights.read(f"model.layers.{index}.{name}", *shape)

    def stack(parts: dict[str, int], inputs: int, biased: bool) -> tuple[Tensor, Tensor | None]:
        weight = torch.cat([read(f"{name}.weight", n, inputs) for name, n in parts.items()])
        if not biased:
            return weight, None
        return weight, torch.cat([read(f"{name}.bias", n) for name, n in parts.items()])

    head_norms = None
    if model.head_norms:
        pair = [read(f"self_attn.{side}_norm.weight", model.head_size) for side in "qk"]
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
