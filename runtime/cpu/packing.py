"""Lays a matrix out as the panels that `tiles` describes, a few rows at a time."""

import torch
from torch import Tensor

from runtime.cpu.arena import Arena, round_up
from runtime.cpu.kernels.linear import TASK_COLUMNS
from runtime.cpu.target import LANES, PANEL
from runtime.geometry import Activation
from runtime.operations import Matrix, quantize
from runtime.weights.lazy import Lazy, chunks

PADDING = -1


def pack(
    arena: Arena,
    weight: Lazy | Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    experts: int,
    gate: Activation | None,
) -> Matrix:
    """Its weight is [panels, depth / steps, PANEL, steps]: a lane holds `steps` of one column."""
    count, inputs = weight.shape
    order, depth = _column_order(count // experts, experts, gate is not None), round_up(inputs, 2)
    lane = torch.int16 if dtype == torch.int8 else torch.int32
    steps = lane.itemsize // dtype.itemsize
    panels = arena.zeros(len(order) // PANEL, depth // steps, PANEL, dtype=lane)
    scales = arena.zeros(len(order), dtype=torch.float32) if dtype == torch.int8 else None
    for columns in chunks(len(order), weight.shape):
        values = _padded(weight, order[columns])
        if depth != inputs:
            values = torch.nn.functional.pad(values, (0, depth - inputs))
        if scales is not None:
            values, scales[columns] = quantize(values)
        lanes = values.to(dtype).contiguous().view(lane).unflatten(0, (-1, PANEL))
        panels.narrow(0, int(columns[0]) // PANEL, len(lanes)).copy_(lanes.mT)
    if bias is not None:
        bias = arena.zeros(len(order), dtype=torch.float32).copy_(_padded(bias, order))
    packed = panels.view(dtype).unflatten(2, (PANEL, steps))
    return Matrix(packed, bias, scales, count // experts, experts, gate)


def _column_order(outputs: int, experts: int, gated: bool) -> Tensor:
    """Which row of the weight each column is. Each expert is padded to whole tasks."""
    rows = torch.arange(experts * outputs).view(experts, outputs)
    if gated:  # A vector of gates lies beside the vector that it multiplies.
        halves = _pad_to(rows.view(experts, 2, -1), LANES)
        rows = halves.unflatten(2, (-1, LANES)).transpose(1, 2).flatten(1)
    return _pad_to(rows, TASK_COLUMNS).flatten()


def _pad_to(rows: Tensor, unit: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -rows.shape[-1] % unit), value=PADDING)


def _padded(source: Lazy | Tensor, rows: Tensor) -> Tensor:
    values = source[rows.clamp(min=0)]
    values[rows == PADDING] = 0
    return values
