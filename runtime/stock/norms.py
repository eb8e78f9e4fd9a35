"""Moves a stock model's RMS norms onto our kernel, which is one launch where theirs are eight."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runtime.operations import Operations


def replace_norms(model: Any, ops: Operations, epsilon: float) -> None:
    """Each family defines its own, so one is replaced only if ours gives the same results."""
    for module in model.modules():
        is_norm = (
            type(module).__name__.endswith("RMSNorm")
            and getattr(module, "weight", None) is not None
        )
        if is_norm and len(inspect.signature(module.forward).parameters) == 1:
            with suppress(RuntimeError):  # it takes or gives another shape or type
                _replace(module, ops, epsilon)


def _replace(module: Any, ops: Operations, epsilon: float) -> None:
    # Only a small row shows the epsilon, and only a lopsided one a norm that works in groups.
    ramp = torch.linspace(-1, 3, module.weight.numel(), device=ops.device)
    probe, weight = torch.stack([ramp, ramp * 1e-4])[None], module.weight.float().flatten()
    for scales in (weight, 1 + weight):
        if torch.allclose(_norm(ops, scales, epsilon, probe), module(probe), rtol=1e-4, atol=1e-7):
            module.forward = partial(_norm, ops, scales, epsilon)
            return


def _norm(ops: Operations, scales: Tensor, epsilon: float, x: Tensor) -> Tensor:
    return ops.norm(x.flatten(0, -2).contiguous(), scales, epsilon).view(x.shape)
