"""The parts that most families have in common, under the names that most give their tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runtime.config import max_length
from runtime.decoder import HEAD, Decoder
from runtime.families.fields import Fields, Unsupported
from runtime.families.rope import read_rope
from runtime.geometry import GELU, SILU, SQUARED_RELU, Activation, Heads, Rope, Routing
from runtime.layers.attention import Attention
from runtime.layers.feed_forward import MLP, Embedding, Experts
from runtime.layers.linear import Linear, Role, fuse
from runtime.layers.parameters import Norm, Vectors
from runtime.layers.residual import Block, Layer, Normed
from runtime.weights.lazy import Lazy, concatenate, constant
from runtime.weights.scope import Scope

HEAD_NORMS = ("q_norm", "k_norm")
ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "relu2": SQUARED_RELU}


@dataclass
class Blueprint:
    """Its fields say how this family's config and tensors differ from Llama's."""

    config: Fields
    root: Scope
    epsilon_field: str = "rms_norm_eps"
    activation_field: str = "hidden_act"
    norm_offset: float = 0.0  # added to the stored weight of each norm
    residual_scale: float = 1.0  # of each block's output

    @property
    def width(self) -> int:
        return int(self.config.hidden_size)

    @property
    def epsilon(self) -> float:
        return float(getattr(self.config, self.epsilon_field))

    @property
    def head_size(self) -> int:
        return int(self.config.get("head_dim") or self.width // self.config.num_attention_heads)

    @property
    def activation(self) -> Activation:
        if (name := self.config.get(self.activation_field, "silu")) not in ACTIVATIONS:
            raise Unsupported(f"its activation is {name}")
        return ACTIVATIONS[name]

    def layers(self) -> Iterator[tuple[int, Scope]]:
        for index in range(self.config.num_hidden_layers):
            yield index, self.root / "model" / "layers" / index

    def layer_type(self, index: int, *known: str) -> str:
        if (kind := self.config.layer_types[index]) not in known:
            raise Unsupported(f"it has layers of type {kind}")
        return str(kind)

    def window(self, index: int) -> int | None:
        kind, window = (
            self.layer_type(index, "full_attention", "sliding_attention"),
            self.config.sliding_window,
        )
        return window if kind == "sliding_attention" else None

    def rope(self, **options: Any) -> Rope:
        return read_rope(self.config, self.head_size, **options)

    def norm(self, scope: Scope, size: int | None = None) -> Norm:
        weight = scope.tensor("weight", size or self.width)
        return Norm(weight.map(lambda stored: stored + self.norm_offset), self.epsilon)

    def linear(self, scope: Scope, outputs: int, inputs: int = 0, bias: bool = False) -> Linear:
        weight = scope.tensor("weight", outputs, inputs or self.width)
        return Linear(weight, scope.tensor("bias", outputs) if bias else None)

    def output(self, scope: Scope, inputs: int, bias: bool = False) -> Linear:
        """The linear layer that ends a block."""
        return replace(self.linear(scope, self.width, inputs, bias), scale=self.residual_scale)

    def heads(self, rope: Rope | None, **changes: Any) -> Heads:
        size = changes.pop("size", None) or self.head_size
        kv = changes.pop("kv", None) or self.config.num_key_value_heads
        heads = Heads(self.config.num_attention_heads, kv, size, size, size**-0.5, rope)
        if heads.queries % heads.kv or size % 2:
            raise Unsupported(f"it has {heads.queries} and {kv} heads of size {size}")
        heads = replace(heads, **changes)
        # Some configs state a window that no sequence can outgrow. It needs no pages of its own.
        if heads.window and heads.window >= max_length(self.config.config):
            return replace(heads, window=None)
        return heads

    def projections(self, scope: Scope, heads: Heads, bias: bool = False) -> dict[str, Linear]:
        return {
            "queries": self.linear(scope / "q_proj", heads.queries * heads.size, bias=bias),
            "keys": self.linear(scope / "k_proj", heads.kv * heads.size, bias=bias),
            "values": self.linear(scope / "v_proj", heads.kv * heads.size, bias=bias),
        }

    def attention(
        self,
        scope: Scope,
        heads: Heads,
        *,
        bias: bool = False,
        output_bias: bool | None = None,
        head_norms: Sequence[str] = (),
        projections: dict[str, Linear] | None = None,
        output: str = "o_proj",
    ) -> Attention:
        norms = [self.norm(scope / name, heads.size).weight for name in head_norms]
        output_bias = bias if output_bias is None else output_bias
        return Attention(
            heads,
            projections or self.projections(scope, heads, bias),
            self.output(scope / output, heads.queries * heads.size, output_bias),
            head_norms=Vectors(norms) if norms else None,
            epsilon=self.epsilon,
            sinks=Vectors([scope.tensor("sinks", heads.queries)]) if heads.sinks else None,
        )

    def mlp(self, scope: Scope, size: int | None = None, bias: bool = False) -> MLP:
        size = size or self.config.intermediate_size
        halves = [self.linear(scope / name, size, bias=bias) for name in ("gate_proj", "up_proj")]
        return MLP(fuse(halves, self.activation), self.output(scope / "down_proj", size, bias))

    def fused_mlp(self, up: Scope, down: Scope, size: int) -> MLP:
        """One tensor holds the gate's rows and then the others."""
        gated = replace(self.linear(up, 2 * size), gate=self.activation)
        return MLP(gated, self.output(down, size))

    def expert_mlp(
        self, scope: Scope, count: int, size: int, width: int = 0, gated: bool = True
    ) -> MLP:
        """A tensor for each expert, or one for all: checkpoints of one family come both ways."""

        def matrices(stacked: str, names: list[str], outputs: int, inputs: int) -> Lazy:
            shape = count, len(names) * outputs, inputs
            own = (scope / expert / name for expert in range(count) for name in names)
            apart = concatenate([each.tensor("weight", outputs, inputs) for each in own])

            def found() -> Lazy:
                if not (stored := scope.shape(stacked)):
                    return apart
                transposed = stored != shape and stored == (count, inputs, shape[1])
                return scope.stacked(stacked, *shape, transposed=transposed)

            return Lazy(apart.shape, lambda rows: found().read(rows), lambda: found().runs)

        width = width or self.width
        down = Linear(matrices("down_proj", ["down_proj"], width, size), experts=count)
        if not gated:
            up = Linear(matrices("up_proj", ["up_proj"], size, width), experts=count)
            return MLP(up, down, self.activation)
        halves = matrices("gate_up_proj", ["gate_proj", "up_proj"], size, width)
        return MLP(Linear(halves, gate=self.activation, experts=count), down)

    def experts(
        self,
        routing: Routing,
        router: Linear,
        mlp: MLP,
        *,
        choice_bias: Lazy | None = None,
        factors: Lazy | None = None,
    ) -> Experts:
        in_reach = routing.experts // routing.groups * routing.chosen_groups
        if routing.experts % routing.groups or not 0 < routing.chosen <= in_reach:
            raise Unsupported(f"it chooses {routing.chosen} of {routing.experts} experts")
        rows = choice_bias or constant(0, routing.experts), factors or constant(1, routing.experts)
        routing = routing._replace(scale=routing.scale * self.residual_scale)
        return Experts(routing, replace(router, role=Role.ROUTER), Vectors(rows), mlp)

    def filters(self, scope: Scope, channels: int, taps: int, bias: bool) -> list[Lazy]:
        """A convolution's taps and bias, as `Operations.convolve` takes them."""
        stored = scope.tensor("weight", channels, 1, taps)

        def tap(index: int) -> Lazy:
            return Lazy((channels,), lambda rows: stored[rows][:, 0, index])

        last = scope.tensor("bias", channels) if bias else constant(0, channels)
        return [*map(tap, range(taps)), last]

    def decay_rates(self, scope: Scope, heads: int) -> Lazy:
        """A recurrence's rates are negative, and are stored as the logarithms of their sizes."""
        return scope.tensor("A_log", heads).map(lambda logs: -logs.exp())

    def layer(self, scope: Scope, mixer: Block, feed_forward: Block) -> Layer:
        return Layer(
            Normed(self.norm(scope / "input_layernorm"), mixer),
            [Normed(self.norm(scope / "post_attention_layernorm"), feed_forward)],
        )

    def table(self, name: str, rows: int, width: int) -> Linear:
        return replace(self.linear(self.root / "model" / name, rows, width), role=Role.TABLE)

    @cached_property
    def embedding(self) -> Embedding:
        table = self.table("embed_tokens", self.config.vocab_size, self.width)
        return Embedding(table, range(self.width))

    def decoder(self, layers: Sequence[Layer], final_norm: str = "norm", **options: Any) -> Decoder:
        head = Linear(self.root.tensor(HEAD, self.config.vocab_size, self.width), role=Role.HEAD)
        norm = self.norm(self.root / "model" / final_norm)
        return Decoder(self.embedding, layers, norm, head, **options)
