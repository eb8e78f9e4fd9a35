"""Lays a matrix out as `tiles` or `strips` describes, a few rows at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from runtime.cpu.arena import Arena, round_up
from runtime.cpu.strips import BAND, BANDS
from runtime.cpu.target import LANES, PANEL, TASK_COLUMNS
from runtime.geometry import Activation
from runtime.operations import Matrix
from runtime.weights.lazy import Lazy, chunks
from runtime.weights.packed import STRIP, Packed
from runtime.weights.planes import to_planes

PADDING = -1
MOST_THREADS = 4  # Each holds a chunk, and more would only wait for the GIL.


def pack(
    arena: Arena,
    threads: int,
    weight: Lazy,
    bias: Tensor | None,
    dtype: torch.dtype,
    experts: int,
    gate: Activation | None,
) -> Matrix:
    """Its weight is bytes, with a row of the size of TASK_COLUMNS columns for each task."""
    (count, inputs), layout = weight.shape, weight.layout
    order = _column_order(count // experts, experts, gate is not None)
    size = layout.row_bytes(inputs) if layout else round_up(inputs, 2) * dtype.itemsize
    tasks = arena.zeros(len(order) // TASK_COLUMNS, TASK_COLUMNS * size, dtype=torch.uint8)

    @torch.inference_mode()
    def write(columns: Tensor) -> None:
        own = slice(int(columns[0]) // TASK_COLUMNS, int(columns[-1]) // TASK_COLUMNS + 1)
        if layout:
            rows = weight.packed(order[columns].clamp(min=0))
            _write_strips(rows, order[columns], tasks.view(BANDS, len(tasks), -1)[:, own])
        else:
            _write_panels(_padded(weight, order[columns]).to(dtype), tasks[own])

    # Torch's own threads gain little on operations as small as these.
    with ThreadPoolExecutor(min(threads, MOST_THREADS)) as pool:
        list(pool.map(write, chunks(len(order), weight.shape)))
    if bias is not None:
        bias = arena.zeros(len(order), dtype=torch.float32).copy_(_padded(bias, order))
    return Matrix(tasks, bias, layout, inputs, count // experts, experts, gate)


def _write_panels(values: Tensor, out: Tensor) -> None:
    if values.shape[1] % 2:
        values = torch.nn.functional.pad(values, (0, 1))
    lanes = values.contiguous().view(torch.int32).unflatten(0, (-1, PANEL))
    out.view(torch.int32).view(len(lanes), -1, PANEL).copy_(lanes.mT)


def _write_strips(rows: Packed, order: Tensor, out: Tensor) -> None:
    """`out` is [BANDS, tasks, bytes]. The records' parts are written one at a time."""
    rows = rows.in_whole_periods()
    periods, start = rows.codes.shape[1] // rows.layout.period, 0
    records = out.transpose(0, 1).unflatten(2, (periods, -1))  # [tasks, BANDS, periods, bytes]
    for part in _record_parts(rows, is_real=order != PADDING):
        source = part.reshape(len(records), BANDS, BAND, periods, -1)
        end = start + source.shape[-1] * BAND * part.itemsize
        target = records[..., start:end].view(part.dtype).unflatten(3, (-1, BAND))
        target.copy_(source.permute(0, 1, 3, 4, 2))  # A band's columns become the last axis.
        start = end


def _record_parts(rows: Packed, is_real: Tensor) -> Iterator[Tensor]:
    """The fields and then the codes, each with a row for every column."""
    for field in rows.fields.values():
        # With no scale and no minimum, a column of padding has weights of zero.
        yield (field.view(torch.uint8) * is_real[:, None]).view(field.dtype)
    if rows.layout.is_fp8:
        yield rows.codes
    else:
        by_strip = len(is_real), rows.codes.shape[1] // STRIP, -1
        planes = [plane.view(by_strip) for plane in to_planes(rows.codes, rows.layout.bits)]
        yield torch.cat(planes, dim=2) if len(planes) > 1 else planes[0]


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
