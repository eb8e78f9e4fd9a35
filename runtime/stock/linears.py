"""Moves a stock model's linear layers and experts onto our operations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runtime.errors import refusal
from runtime.operations import Operations

SMALLEST = 256  # outputs; a narrower layer gains nothing, and routers read their weights directly


def replace_linears(model: Any, ops: Operations) -> None:
    embedding = model.get_input_embeddings().weight
    for module in model.modules():
        is_wide = type(module) is torch.nn.Linear and module.out_features >= SMALLEST
        if is_wide and module.weight.dtype == ops.dtype:
            module.forward = partial(ops.product, ops.matrix(module.weight, module.bias))
            if module.weight is not embedding:
                _release(module.weight)


def replace_experts(model: Any, ops: Operations) -> None:
    for module in filter(_is_experts, model.modules()):
        expected = module(*(trial := _trial_batch(module)))
        module.forward = _Experts(module, ops)
        if not (module(*trial) - expected).float().norm() <= 0.1 * expected.float().norm():
            raise refusal("its experts are not laid out as we expect")


def _trial_batch(module: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Four rows, each sent to the first and the last expert."""
    down = module.down_proj  # [experts, outputs, inputs], unless it is transposed
    width = down.shape[2 if module.is_transposed else 1]
    rows = torch.randn(4, width, generator=torch.Generator().manual_seed(0)).to(down)
    chosen = torch.tensor([[0, len(down) - 1]] * 4, device=down.device)
    return rows, chosen, down.new_full(chosen.shape, 0.5)


def _release(weight: Tensor) -> None:
    """Its type and device stay, since models ask for those. Any other use now raises."""
    weight.data = weight.new_empty(0)


def _is_experts(module: Any) -> bool:
    """Whether it follows transformers' common layout for a mixture of experts."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


class _Experts:
    def __init__(self, module: Any, ops: Operations) -> None:
        self._ops = ops
        self._count = len(module.down_proj)
        self._activate = module._apply_gate if module.has_gate else module.act_fn
        self._up, self._down = (
            self._layers(module, name)
            for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        )

    def _layers(self, module: Any, name: str) -> Any:
        weights = getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else None
        layers = self._ops.experts(weights.mT if module.is_transposed else weights.detach(), biases)
        _release(weights)
        return layers

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ops = self._ops
        routes = ops.route(top_k_index.flatten(), self._count)
        inner = self._activate(ops.routed(hidden_states, self._up, routes, top_k_index.shape[1]))
        results = ops.routed(inner, self._down, routes, 1).unflatten(0, top_k_index.shape)
        return (results * top_k_weights[:, :, None]).sum(dim=1).to(hidden_states.dtype)
