"""Compares tuned operations with the reference, on the device that is about to serve."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from runtime.batch import Span
from runtime.decoder import TunedNetwork
from runtime.families.blueprint import HEAD_NORMS, Blueprint
from runtime.families.fields import Fields
from runtime.geometry import Geometry, Heads, Recurrence, Routing
from runtime.layers.attention import LatentAttention
from runtime.layers.linear import Linear
from runtime.layers.parameters import Vectors
from runtime.layers.recurrent import LinearAttention, ShortConvolution
from runtime.layers.residual import Block
from runtime.operations import Operations, Precision, Rows
from runtime.reference import TorchOperations
from runtime.weights.lazy import Lazy, concatenate
from runtime.weights.random import RandomWeights
from runtime.weights.scope import Scope

# A prompt past one block of keys; then a mixed batch with a shared prefix; then one of decodes.
_PAGES = list(range(10))
_STEPS = (
    [Span(range(290), 0, _PAGES, 2, revocable=2)],
    [
        Span([7], 290, _PAGES, 1, replayed=2, revocable=1),
        Span(range(40), 288, [*_PAGES[:9], 10, 11], 3, state=1),
        Span([1, 2], 0, [12], 1, state=2),
    ],
    [Span([8, 9], 291, _PAGES, 2, replayed=1), Span([3], 2, [12], 1, state=2)],
)
ROUNDING_ERROR = 5e-2
MANY_ROWS = 300  # With so many, CUDA unpacks the whole matrix, as it does an embedding's rows.
_WINDOW = 50
_CONFIG = SimpleNamespace(
    attribute_map={}, vocab_size=300, hidden_size=72, intermediate_size=104, rms_norm_eps=1e-5
)


def disagreement(
    make: Callable[[Geometry], Operations],
    geometry: Geometry,
    device: torch.device,
    samples: Sequence[Lazy] = (),
) -> str | None:
    """Runs a small random model that has this one's head sizes, and its experts or state. Then
    multiplies by these samples of its packed weights.
    """
    network = miniature(geometry, device)
    tuned = make(network.geometry)
    reference = TorchOperations(network.geometry, Precision(torch.float32), device)
    ours, expected = (_logits(network, ops) for ops in (tuned, reference))
    allowed = 1e-3 if tuned.precision.cache_dtype == torch.float32 else ROUNDING_ERROR
    if not (error := _error(ours, expected)) < allowed:
        return f"their logits are off by {error:.1%}"
    for weight in samples:
        if not (error := _packed_error(tuned, weight, geometry)) < ROUNDING_ERROR:
            return f"their products with packed weights are off by {error:.1%}"
    return None


def _packed_error(ops: Operations, weight: Lazy, geometry: Geometry) -> float:
    """Few rows, many rows, experts and heads each have a kernel of their own on a GPU."""
    matrix, values = ops.matrix(weight), weight.whole().cpu()
    x = torch.randn(MANY_ROWS, weight.shape[1], generator=torch.Generator().manual_seed(0))
    inputs, product = x.to(ops.device, ops.dtype), partial(ops.linear, matrix=matrix)
    results = [ops.at_once(product, inputs[:rows]) for rows in (2, MANY_ROWS)]
    twins = ops.matrix(concatenate([weight, weight]), experts=2)
    if any(heads.latent for heads in geometry.attention):
        by_head = partial(ops.linear_by_head, matrix=twins)
        both = ops.at_once(by_head, inputs[:4].view(2, -1))
        results.append(both.reshape(4, -1))
    if geometry.routing:

        def routed(x: Rows, choices: Rows) -> Rows:
            return ops.linear(x, twins, routes=ops.group(choices, 2))

        choices = torch.ones(2, 1, dtype=torch.int32, device=ops.device)
        results.append(ops.at_once(routed, inputs[:2], choices))
    # Each result is judged as a whole, since a narrow matrix can give a row that is nearly zero.
    expected = x @ values.T
    errors = [
        _error(each.cpu().reshape(1, -1), expected[: len(each)].view(1, -1)) for each in results
    ]
    return float(torch.tensor(errors).max())


def _error(ours: Tensor, expected: Tensor) -> float:
    return float(((ours - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max())


def miniature(geometry: Geometry, device: torch.device) -> TunedNetwork:
    weights = RandomWeights(device)
    model, layers = Blueprint(Fields(_CONFIG), Scope(weights)), []
    for index, mixer in enumerate(_mixers(model, geometry)):
        scope = model.root / index
        block = (
            _experts(model, geometry.routing)
            if geometry.routing and not index
            else model.mlp(scope)
        )
        layers.append(model.layer(scope, mixer, block))
    return TunedNetwork(model.decoder(layers), weights, tied=False)


def _mixers(model: Blueprint, geometry: Geometry) -> Iterator[Block]:
    kinds = {(h.queries, h.kv, h.size, not h.window, h.softcap): h for h in geometry.attention}
    for heads in kinds.values():
        # A larger scale needs the small keys of a trained model. On random ones it magnifies
        # rounding.
        scale, window = min(heads.scale, heads.score_size**-0.5), heads.window and _WINDOW
        if heads.latent:
            yield _latent_attention(model, replace(heads, scale=scale))
            continue
        small = replace(heads, scale=scale, window=window, value_size=heads.size, borrows=None)
        yield model.attention(model.root, small, bias=True, head_norms=HEAD_NORMS)
    if geometry.recurrences:
        recurrence = replace(geometry.recurrences[0], heads=2, key_heads=1)
        yield _linear_attention(model, recurrence, geometry.convolutions[0].taps)
    elif geometry.convolutions:
        filters = model.filters(
            model.root / "conv", model.width, geometry.convolutions[0].taps, True
        )
        projection = model.linear(model.root / "in", 3 * model.width)
        yield ShortConvolution(projection, Vectors(filters), model.output(model.root, model.width))


def _latent_attention(model: Blueprint, heads: Heads) -> Block:
    scope, count, rank, size = model.root / "latent", heads.queries, heads.value_size, 24
    return LatentAttention(
        heads,
        compress=model.linear(scope / "in", count * (heads.size + size) + heads.score_size),
        query_norm=None,
        expand_queries=None,
        kv_norm=model.norm(scope / "norm", rank),
        absorb_keys=Linear(scope.tensor("keys", count * rank, size), heads=count),
        expand_values=Linear(scope.tensor("values", count * size, rank), heads=count),
        output=model.output(scope / "out", count * size),
    )


def _linear_attention(model: Blueprint, recurrence: Recurrence, taps: int) -> Block:
    scope, widths = model.root / "recurrent", recurrence.widths
    noise = scope.tensor("parameters", recurrence.heads)
    return LinearAttention(
        recurrence,
        model.linear(scope / "in", sum(widths) + widths[2]),
        Vectors(model.filters(scope / "conv", sum(widths[:3]), taps, bias=True)),
        Vectors([noise.map(lambda x: -x.abs() / 8), noise, noise]),
        model.norm(scope / "norm", widths[2]),
        model.output(scope / "out", widths[2]),
    )


def _experts(model: Blueprint, routing: Routing) -> Block:
    """Every expert is chosen, since rounding could otherwise change a choice."""
    scope, count = model.root / "experts", 3
    routing = Routing(count, count, routing.sigmoid, routing.normalized)
    return model.experts(routing, model.linear(scope, count), model.expert_mlp(scope, count, 40))


def _logits(network: TunedNetwork, ops: Operations) -> Tensor:
    network.load(ops)
    sliding = ops.layout.sliding
    ops.allocate_cache(13 * (1 + sliding.pages), slots=3)
    run = network.runner()
    first, *others = ([sliding.spread(span) for span in spans] for spans in _STEPS)
    logits = [run(first).clone()]
    ops.copy_state(0, 1)
    return torch.cat([*logits, *(run(spans).clone() for spans in others)])
