"""Compares tuned operations with the reference, on the device that is about to serve."""

from collections.abc import Callable
from dataclasses import replace

import torch

from runtime.architecture import Architecture
from runtime.batch import Span
from runtime.checkpoint import RandomWeights
from runtime.decoder import FusedNetwork
from runtime.operations import Geometry, Operations, Precision
from runtime.reference import TorchOperations

# A prompt past one block of keys; then a mixed batch with a shared prefix; then one of decodes.
_PAGES = list(range(10))
_STEPS = (
    [Span(range(290), 0, _PAGES, 2)],
    [
        Span([7], 290, _PAGES, 1),
        Span(range(40), 288, [*_PAGES[:9], 10, 11], 3),
        Span([1, 2], 0, [12], 1),
    ],
    [Span([8, 9], 291, _PAGES, 2), Span([3], 2, [12], 1)],
)
_WINDOW = 50
_VOCABULARY = 300


def disagreement(
    make: Callable[[Geometry], Operations], geometry: Geometry, head_norms: bool
) -> str | None:
    """Runs a small random model that has each of this model's kinds of attention."""
    kinds = {(h.queries, h.kv, h.size, not h.window, h.softcap): h for h in geometry.layers}
    # A larger scale needs the small keys of a trained model. On random ones it magnifies rounding.
    layers = tuple(
        replace(h, window=h.window and _WINDOW, scale=min(h.scale, h.size**-0.5))
        for h in kinds.values()
    )
    small = replace(geometry, layers=layers, norm_epsilon=1e-5)
    architecture = Architecture(
        small, _VOCABULARY, 72, 104, attention_bias=True, head_norms=head_norms
    )
    tuned = make(small)
    reference = TorchOperations(small, Precision(torch.float32, tuned.int8), tuned.device)
    ours, expected = (_logits(architecture, ops) for ops in (tuned, reference))
    error = float(((ours - expected).norm(dim=1) / expected.norm(dim=1)).max())
    allowed = 1e-3 if tuned.dtype == torch.float32 and not tuned.int8 else 5e-2
    return None if error < allowed else f"their logits are off by {error:.1%}"


def _logits(architecture: Architecture, ops: Operations) -> torch.Tensor:
    network = FusedNetwork(architecture, RandomWeights(ops.device))
    network.load(ops)
    ops.allocate_cache(13)
    run = network.runner()
    return torch.cat([*(run(spans).clone() for spans in _STEPS), _through_experts(ops)])


def _through_experts(ops: Operations) -> torch.Tensor:
    read = RandomWeights(ops.device).read
    experts = ops.experts(read("experts", 4, _VOCABULARY, 72), None)
    routes = ops.route(torch.tensor([3, 0, 3, 1, 0, 3], device=ops.device), 4)
    return ops.routed(read("rows", 3, 72).to(ops.dtype), experts, routes, 2).float()
