"""Rounds weights to the nearest code as they are read, for `--quantize`."""

import torch
from torch import Tensor, bfloat16

from runtime.weights.lazy import Lazy, Run
from runtime.weights.packed import STRIP, Layout, Packed

INT8 = Layout(8, STRIP, bfloat16, zero=128)
INT6 = Layout(6, STRIP, bfloat16, zero=32)
INT4 = Layout(4, STRIP, bfloat16, has_zeros=True)
# For the layers, and for the embeddings and the head, where four bits would cost the most.
LAYOUTS = {"int8": (INT8, INT8), "int4": (INT4, INT6)}


def rounded(weight: Lazy, layout: Layout) -> Lazy:
    """Weights that already have so few bits are left as they are."""
    if weight.layout and weight.layout.bits <= layout.bits:
        return weight
    runs = [Run(layout, weight.shape[0])]
    return Lazy(weight.shape, lambda rows: _round(weight[rows], layout), lambda: runs)


def _round(values: Tensor, layout: Layout) -> Packed:
    inputs, top = values.shape[1], 2**layout.bits - 1
    padded = torch.nn.functional.pad(values.float(), (0, -inputs % layout.group))
    groups = padded.unflatten(1, (-1, layout.group))
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(0)
    step = (high - low) / top if layout.has_zeros else high.maximum(-low) / (top - layout.zero)
    # The margin keeps a scale from being rounded down, which would clip the largest weight.
    fields = {"scales": (step * (1 + 2**-8)).clamp_(min=1e-30).to(layout.scale_type)}
    if layout.has_zeros:
        fields["zeros"] = (-low / fields["scales"]).round_().to(torch.uint8)
    codes = (groups / fields["scales"]).round_().add_(fields.get("zeros", layout.zero))
    return Packed(
        layout,
        codes.clamp_(0, top).to(torch.uint8).flatten(1)[:, :inputs],
        {name: field.squeeze(2) for name, field in fields.items()},
    )
