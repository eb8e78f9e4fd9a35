"""Moves a stock model's linear layers and experts onto our operations."""

import ctypes
import mmap
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runtime import formulas
from runtime.errors import refusal
from runtime.geometry import GELU, SILU, Activation
from runtime.layers.linear import Linear, Role
from runtime.operations import Operations, Rows
from runtime.weights.lazy import constant, in_memory

SMALLEST = 256  # outputs; a narrower layer gains nothing, and routers read their weights directly


def replace_linears(model: Any, ops: Operations) -> None:
    embedding = model.get_input_embeddings().weight
    for module in model.modules():
        is_wide = type(module) is torch.nn.Linear and module.out_features >= SMALLEST
        if is_wide and module.weight.dtype == ops.dtype:
            role = Role.HEAD if module is model.get_output_embeddings() else Role.LAYER
            linear = _loaded(ops, module.weight, module.bias, role=role)
            module.forward = partial(_linear, ops, partial(linear, ops))
            if module.weight.data_ptr() != embedding.data_ptr():
                _release(module.weight)


def _loaded(ops: Operations, weight: Tensor, bias: Tensor | None, **options: Any) -> Linear:
    linear = Linear(in_memory(weight), None if bias is None else in_memory(bias), **options)
    linear.load(ops)
    linear.weight = constant(0, *weight.shape)  # The original must not be kept alive.
    return linear


def _linear(ops: Operations, chain: Callable[[Rows], Rows], x: Tensor) -> Tensor:
    flat = ops.at_once(chain, x.flatten(0, -2))
    return flat.unflatten(0, x.shape[:-1])


def replace_experts(model: Any, ops: Operations) -> None:
    """Those with an activation that we lack stay as transformers runs them."""
    for module in filter(_is_experts, model.modules()):
        if gate := _activation(module):
            expected = module(*(trial := _trial_batch(module)))
            module.forward = _Experts(module, ops, gate)
            if not (module(*trial) - expected).float().norm() <= 0.1 * expected.float().norm():
                raise refusal("its experts are not laid out as we expect")


def _is_experts(module: Any) -> bool:
    """Whether it follows transformers' common layout for a mixture of gated experts."""
    has_norm = getattr(module, "has_post_expert_norm", False)
    return hasattr(module, "is_transposed") and module.has_gate and not has_norm


def _activation(module: Any) -> Activation | None:
    down = module.down_proj  # [experts, outputs, inputs], unless it is transposed
    size = down.shape[1 if module.is_transposed else 2]
    probe = torch.logspace(-1, 3, 2 * size, device=down.device) * torch.tensor([[1], [-1]]).to(down)
    probe = torch.cat([probe, probe.flip(1)])  # Large values show any clamp.
    gates, values = probe.chunk(2, dim=1)
    for activation in (SILU, GELU):
        ours = formulas.activate(gates, activation, values)
        if torch.allclose(ours, module._apply_gate(probe).float(), rtol=1e-4, atol=1e-4):
            return activation
    return None


def _trial_batch(module: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Four rows, each sent to the first and the last expert."""
    down = module.down_proj
    width = down.shape[2 if module.is_transposed else 1]
    rows = torch.randn(4, width, generator=torch.Generator().manual_seed(0)).to(down)
    chosen = torch.tensor([[0, len(down) - 1]] * 4, device=down.device)
    return rows, chosen, down.new_full(chosen.shape, 0.5)


def _release(weight: Tensor) -> None:
    """Its type and device stay, since models ask for those. Any other use now raises."""
    # A weight may be a view of the mapped checkpoint, which other tensors keep resident.
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if weight.is_cpu and weight.is_contiguous() and length > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        )
    weight.data = weight.new_empty(0)


class _Experts:
    def __init__(self, module: Any, ops: Operations, gate: Activation) -> None:
        self._ops = ops
        self._up = self._linear(module, "gate_up_proj", gate)
        self._down = self._linear(module, "down_proj", None)

    def _linear(self, module: Any, name: str, gate: Activation | None) -> Linear:
        stored = getattr(module, name)
        weight = (stored.mT if module.is_transposed else stored).flatten(0, 1)
        bias = getattr(module, f"{name}_bias").flatten() if module.has_bias else None
        linear = _loaded(self._ops, weight, bias, experts=len(stored), gate=gate)
        _release(stored)
        return linear

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._ops.at_once(self._mix, hidden_states, top_k_index, top_k_weights)

    def _mix(self, x: Rows, choices: Rows, weights: Rows) -> Rows:
        ops = self._ops
        routes = ops.group(choices, self._up.experts)
        inner = self._up(ops, x, routes=routes)
        return ops.combine(self._down(ops, inner, routes=routes), weights, routes)
