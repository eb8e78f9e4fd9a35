"""Moves a stock model's linear layers and experts onto our operations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runtime.operations import Matrix, Operations

SMALLEST = 256  # outputs; a narrower layer gains nothing, and routers read their weights directly


def replace_linears(model: Any, ops: Operations) -> None:
    embedding = model.get_input_embeddings().weight
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.out_features >= SMALLEST:
            if module.weight.dtype == ops.dtype:
                module.forward = partial(_product, ops, ops.matrix(module.weight, module.bias))  # type: ignore[method-assign]
                if module.weight is not embedding:
                    _release(module.weight)
        elif _is_experts(module):
            module.forward = _Experts(module, ops)


def _release(weight: Tensor) -> None:
    """Its type and device stay, since models ask for those. Any other use now raises."""
    weight.data = weight.new_empty(0)


def _product(ops: Operations, matrix: Matrix, x: Tensor) -> Tensor:
    flat = ops.at_once(
        lambda rows: ops.linear(rows, matrix), x.flatten(0, -2).contiguous(), product=True
    )
    return flat.unflatten(0, x.shape[:-1])


def _is_experts(module: Any) -> bool:
    """Whether it follows transformers' common layout for a mixture of experts."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


class _Experts:
    def __init__(self, module: Any, ops: Operations) -> None:
        self._ops = ops
        self._activate = module._apply_gate if module.has_gate else module.act_fn
        self._up, self._down = (
            self._matrices(module, name)
            for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        )

    def _matrices(self, module: Any, name: str) -> list[Matrix]:
        weights = getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
        pairs = zip(weights.mT if module.is_transposed else weights, biases, strict=True)
        matrices = [self._ops.matrix(weight, bias) for weight, bias in pairs]
        _release(weights)
        return matrices

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == expert)
            inner = self._activate(_product(self._ops, self._up[expert], hidden_states[rows]))
            result = _product(self._ops, self._down[expert], inner)
            mixed.index_add_(0, rows, result.float() * top_k_weights[rows, ranks, None])
        return mixed.to(hidden_states.dtype)
