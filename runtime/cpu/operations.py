"""The operations on CPU. Calling one records an instruction; the recording is replayed each step.

The residual stream and the results of linears are float32. What feeds a product is of the
`operand` type.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.batch import MOST_REVOCABLE, Batch, Span, flatten
from runtime.cpu.arena import Arena, round_up
from runtime.cpu.buffers import Buffer, Buffers
from runtime.cpu.bytewise import limits_pairs
from runtime.cpu.instructions import Context, Instruction
from runtime.cpu.kernels import (
    attend,
    choose,
    combine,
    convolve,
    embed,
    gather,
    group,
    linear,
    norm,
    pointwise,
    quantize,
    recur,
    regroup,
    remember,
    rotate,
    select,
)
from runtime.cpu.machine import BFLOAT, BYTE, FLOAT, SHORT
from runtime.cpu.packed_product import INPUT_BYTES, product_address, unpacking_address
from runtime.cpu.packing import pack
from runtime.cpu.pages import Pages
from runtime.cpu.program import Program, Workers
from runtime.cpu.strips import BANDS, byte_values
from runtime.cpu.target import PAIRED_OPERANDS, PANEL, TASK_COLUMNS
from runtime.cpu.views import View
from runtime.geometry import IDENTITY, Activation, Convolution, Geometry, Heads, Recurrence, Routing
from runtime.operations import HeadNorms, Matrix, Operations, Precision, Runner
from runtime.weights.lazy import Lazy
from runtime.weights.packed import STRIP, Layout

KINDS = {torch.float32: FLOAT, torch.bfloat16: BFLOAT, torch.int8: BYTE}
NO_WINDOW = 1 << 40


class CpuRoutes(NamedTuple):
    """See `group.Arguments`."""

    groups: Buffer
    sources: Buffer
    places: Buffer
    chosen: int


class CpuOperations(Operations):
    def __init__(
        self, geometry: Geometry, precision: Precision, max_rows: int, threads: int
    ) -> None:
        super().__init__(geometry, precision, torch.device("cpu"))
        self._max_rows = max_rows
        self._operand = self.dtype if PAIRED_OPERANDS else torch.float32
        self._arena = Arena()
        self._buffers = Buffers(self._arena, max_rows)
        self._instructions: list[Instruction] = []
        self._outputs_only = False
        self._recorded: dict[Callable[..., Buffer], tuple[Program, list[Tensor], Tensor]] = {}
        rooms = [
            max_rows * TASK_COLUMNS,
            embed.SCRATCH_SIZE,
            quantize.SCRATCH_SIZE,
            choose.scratch_size(geometry.routing.experts if geometry.routing else 0),
            *(attend.scratch_size(h.group, round_up(h.widest, PANEL)) for h in geometry.attention),
            *(
                recur.scratch_size(r.key_size, max_rows + MOST_REVOCABLE)
                for r in geometry.recurrences
            ),
        ]
        self._workers = Workers(threads, self._arena, max(rooms))
        partials = max(
            attend.partials_size(heads.queries, self._stored_values(heads))
            for heads in geometry.attention
        )
        self._partials = self._arena.zeros(partials, dtype=torch.float32)
        self._finished = self._arena.zeros(attend.ENOUGH_TASKS * threads, dtype=torch.int64)
        self.begin(flatten([Span([0], 0, [0], 0)]))

    def _stored_values(self, heads: Heads) -> int:
        return round_up(heads.value_size, PANEL)

    def _state_columns(self, recurrence: Recurrence) -> int:
        return round_up(recurrence.value_size, recur.STRIP)

    @property
    def _ring_dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def layout_name(self) -> str:
        return f"panels of {PANEL}, {self._operand}"

    def allocate_cache(self, pages: int, slots: int = 0) -> None:
        self._cache_arena, self._recorded = Arena(), {}
        super().allocate_cache(pages, slots)

    def _allocate(self, count: int, elements: int, dtype: torch.dtype) -> Tensor:
        return self._cache_arena.zeros(count, elements, dtype=dtype)

    def matrix(
        self,
        weight: Lazy,
        bias: Tensor | None = None,
        *,
        experts: int = 1,
        gate: Activation | None = None,
    ) -> Matrix:
        return pack(self._arena, self._workers.count, weight, bias, self.dtype, experts, gate)

    def vector(self, weight: Tensor) -> Tensor:
        return self._arena.zeros(*weight.shape, dtype=torch.float32).copy_(weight)

    def indices(self, numbers: Sequence[int]) -> Tensor:
        return self._arena.zeros(len(numbers), dtype=torch.int64).copy_(torch.tensor(numbers))

    def begin(self, batch: Batch) -> None:
        if len(batch.tokens) > self._max_rows:
            raise ValueError(f"a batch of {len(batch.tokens)} rows exceeds {self._max_rows}")
        cos, sin, query_scales = self.rotation(torch.from_numpy(batch.positions))
        self._context = Context(
            batch,
            cos.numpy(),
            sin.numpy(),
            np.empty(0, np.float32) if query_scales is None else query_scales.numpy(),
            rows=len(batch.tokens),
            threads=self._workers.count,
            stored=KINDS[self.dtype],
            operand=KINDS[self._operand],
        )

    def runner(self, forward: Callable[[], Buffer]) -> Runner:
        program, logits = self._recording(forward)

        def run(batch: Batch) -> Tensor:
            self.begin(batch)
            self._workers.run(program, self._context)
            return logits.memory[: len(batch.outputs)]

        return run

    def at_once(self, chain: Callable[..., Buffer], *inputs: Tensor) -> Tensor:
        if chain not in self._recorded:
            staged = [
                self._buffers.take("staged", x.shape[1], torch.float32, False) for x in inputs
            ]
            program, result = self._recording(lambda: chain(*staged))
            # The buffers are lent again, since each chain's result is copied out before the next.
            self._recorded[chain] = program, [buffer.memory for buffer in staged], result.memory
        program, sources, target = self._recorded[chain]
        out = inputs[0].new_empty(len(inputs[0]), target.shape[1])
        for start in range(0, len(out), self._max_rows):
            rows = min(self._max_rows, len(out) - start)
            for source, x in zip(sources, inputs, strict=True):
                source[:rows] = x[start : start + rows]
            self._workers.run(program, self._context._replace(rows=rows))
            out[start : start + rows] = target[:rows]
        return out

    def embed(
        self, table: Matrix, columns: range, scale: float = 1.0, add_to: Buffer | None = None
    ) -> Buffer:
        out = add_to or self._buffers.take(embed, len(columns), torch.float32, self._outputs_only)
        self._record(
            embed,
            table=table.weight.data_ptr(),
            column_bytes=table.weight.shape[1] // TASK_COLUMNS,
            band_stride=table.weight.nbytes // BANDS,
            unpacking=unpacking_address(table.layout) if table.layout else 0,
            first=columns.start,
            scale=scale,
            target=out.view,
            add=out is add_to,
        )
        return out

    def split(self, x: Buffer, widths: Sequence[int]) -> Sequence[Buffer]:
        starts = accumulate(widths, initial=0)
        return [x.columns(start, width) for start, width in zip(starts, widths, strict=False)]

    def concatenate(self, parts: Sequence[Buffer]) -> Buffer:
        widths = [part.width for part in parts]
        out = self._like(parts[0], pointwise, sum(widths))
        for part, own in zip(parts, self.split(out, widths), strict=True):
            self._pointwise(part, IDENTITY, own)
        return out

    def select(self, x: Buffer, columns: Tensor) -> Buffer:
        out = self._like(x, select, len(columns), x.memory.dtype)
        self._record(select, source=x.view, target=out.view, columns=columns.data_ptr())
        return out

    def keep_outputs(self, x: Buffer) -> Buffer:
        self._outputs_only = True
        out = self._buffers.take(gather, x.width, x.memory.dtype, outputs_only=True)
        self._record(gather, source=x.view, target=out.view, rows=0)
        return out

    def norm(
        self,
        x: Buffer,
        weight: Tensor,
        epsilon: float,
        *,
        groups: int = 1,
        in_place: bool = False,
        add_to: Buffer | None = None,
    ) -> Buffer:
        out = add_to or (x if in_place else self._like(x, norm, dtype=self._operand))
        self._record(
            norm,
            source=_float_view(x),
            target=out.view,
            weight=weight.data_ptr(),
            size=x.width // groups,
            epsilon=epsilon,
            add=out is add_to,
        )
        return out

    def activate(
        self,
        x: Buffer,
        activation: Activation,
        *,
        times: Buffer | None = None,
        scale: float = 1.0,
        in_place: bool = False,
        add_to: Buffer | None = None,
    ) -> Buffer:
        out = add_to or (x if in_place else self._like(times or x, pointwise, dtype=self._operand))
        self._pointwise(x, activation, out, times, scale, add=out is add_to)
        return out

    def linear(
        self,
        x: Buffer,
        matrix: Matrix,
        *,
        scale: float = 1.0,
        add_to: Buffer | None = None,
        routes: CpuRoutes | None = None,
    ) -> Buffer:
        if routes and not x.fanout:
            x = self._sorted(x, routes)
        if matrix.layout and not matrix.layout.is_fp8:
            x = self._quantized(x, matrix.layout)
        elif x.memory.dtype != self._operand:
            x = self.activate(x, IDENTITY)
        if matrix.gate:
            out = self._like(x, linear, matrix.outputs // 2, self._operand)
        else:
            out = add_to or self._like(x, linear, matrix.outputs)
        self._record(
            linear,
            source=x.view,
            target=out.view,
            weight=matrix.weight.data_ptr(),
            bias=_address(matrix.bias),
            groups=routes.groups.view.address if routes else 0,
            product=product_address(matrix.layout) if matrix.layout else 0,
            quantized=x.memory.dtype == torch.int8,
            depth=round_up(matrix.inputs, 2),
            column_bytes=matrix.weight.shape[1] // TASK_COLUMNS,
            band_stride=matrix.weight.nbytes // BANDS,
            column_tasks=len(matrix.weight) // matrix.experts,
            scale=scale,
            add=out is add_to,
            gated=matrix.gate is not None,
            activation=matrix.gate or IDENTITY,
        )
        return out

    def linear_by_head(self, x: Buffer, matrix: Matrix) -> Buffer:
        """Each head's inputs become rows of their own, as an expert's are."""
        heads = matrix.experts
        inputs = self._like(replace(x, fanout=heads), regroup, matrix.inputs, self._operand)
        self._record(regroup, wide=x.view, tall=inputs.view, to_tall=True)
        results, out = self.linear(inputs, matrix), self._like(x, regroup, heads * matrix.outputs)
        self._record(regroup, wide=out.view, tall=results.view, to_tall=False)
        return out

    def rotate_and_store(
        self,
        heads: Heads,
        queries: Buffer,
        keys: Buffer | None = None,
        values: Buffer | None = None,
        *,
        norms: HeadNorms | None = None,
    ) -> Buffer:
        out = self._like(queries, rotate, dtype=self._operand)
        self._record(
            rotate,
            queries=_float_view(queries),
            keys=_view(keys),
            values=_view(values),
            target=out.view,
            pages=self._pages(heads),
            first_angle=self._rope_starts[heads.rope] if heads.rope else 0,
            pairs=len(heads.rope.frequencies) if heads.rope else 0,
            norms=norms.weights.data_ptr() if norms else 0,
            norm_count=len(norms.weights) if norms else 0,
            epsilon=norms.epsilon if norms else 0,
            hadamard_size=self._hadamard_size(heads),
        )
        return out

    def attend(
        self,
        heads: Heads,
        queries: Buffer,
        sinks: Tensor | None = None,
        latent_queries: Buffer | None = None,
    ) -> Buffer:
        out = self._like(queries, attend, heads.queries * heads.value_size, self._operand)
        self._record(
            attend,
            queries=queries.view.address,
            latent_queries=_view(latent_queries),
            target=out.view,
            pages=self._pages(heads),
            sinks=_address(sinks),
            window=heads.window or NO_WINDOW,
            scale=heads.scale,
            softcap=heads.softcap,
            partials=self._partials.data_ptr(),
            finished=self._finished.data_ptr(),
        )
        return out

    def convolve(self, x: Buffer, convolution: Convolution, filters: Tensor) -> Buffer:
        out, ring = self._like(x, convolve), self._ring(convolution)
        self._record(
            convolve,
            source=_float_view(x),
            target=out.view,
            ring=ring,
            filters=filters.data_ptr(),
            taps=convolution.taps,
            activation=convolution.activation,
        )
        self._record(remember, source=x.view, ring=ring)
        return out

    def recur(self, x: Buffer, recurrence: Recurrence, parameters: Tensor) -> Buffer:
        out, ring = self._like(x, recur, recurrence.widths[2]), self._ring(recurrence)
        self._record(
            recur,
            source=_float_view(x),
            target=out.view,
            ring=ring,
            states=self.states[:, self._state_starts[recurrence] :].data_ptr(),
            slot_stride=self.state_elements,
            parameters=parameters.data_ptr(),
            **vars(recurrence),
        )
        self._record(remember, source=x.view, ring=ring)
        return out

    def choose(
        self, x: Buffer, router: Matrix, routing: Routing, parameters: Tensor
    ) -> tuple[Buffer, Buffer]:
        logits = self.linear(x, router)
        choices, weights = (self._like(x, choose, routing.chosen) for _ in range(2))
        self._record(
            choose,
            logits=logits.view,
            target=choices.view,
            weights=weights.view,
            parameters=parameters.data_ptr(),
            routing=routing,
        )
        return choices, weights

    def group(self, choices: Buffer, count: int) -> CpuRoutes:
        # These hold flat lists, so only their size matters. No more experts than choices have rows.
        groups, sources, places = (
            self._like(choices, group, 3 * choices.width + 1, torch.int64) for _ in range(3)
        )
        self._record(
            group,
            choices=choices.view,
            experts=count,
            groups=groups.view.address,
            sources=sources.view.address,
            places=places.view.address,
        )
        return CpuRoutes(groups, sources, places, choices.width)

    def combine(
        self, x: Buffer, weights: Buffer, routes: CpuRoutes, add_to: Buffer | None = None
    ) -> Buffer:
        out = add_to or self._like(weights, combine, x.width)
        self._record(
            combine,
            source=_float_view(x),
            weights=weights.view,
            places=routes.places.view.address,
            target=out.view,
            add=out is add_to,
        )
        return out

    def _pointwise(
        self,
        x: Buffer,
        activation: Activation,
        out: Buffer,
        times: Buffer | None = None,
        scale: float = 1.0,
        add: bool = False,
    ) -> None:
        self._record(
            pointwise,
            source=_float_view(x),
            times=_view(times),
            target=out.view,
            activation=activation,
            scale=scale,
            add=add,
        )

    def _quantized(self, x: Buffer, layout: Layout) -> Buffer:
        if x.width > quantize.WIDEST:
            raise ValueError(f"a packed matrix can have {quantize.WIDEST} inputs at most")
        out = self._like(x, quantize, math.ceil(x.width / STRIP) * INPUT_BYTES, torch.int8)
        self._record(
            quantize,
            source=x.view,
            target=out.view,
            group=min(layout.group, STRIP),
            limits_pairs=limits_pairs(byte_values(layout)),
        )
        return out

    def _sorted(self, x: Buffer, routes: CpuRoutes) -> Buffer:
        out = self._like(replace(x, fanout=routes.chosen), gather, dtype=self._operand)
        self._record(gather, source=x.view, target=out.view, rows=routes.sources.view.address)
        return out

    def _like(
        self, x: Buffer, writer: ModuleType, width: int = 0, dtype: torch.dtype = torch.float32
    ) -> Buffer:
        """A new buffer with the same rows."""
        return self._buffers.take(writer, width or x.width, dtype, x.outputs_only, x.fanout)

    def _pages(self, heads: Heads) -> Pages:
        group = attend.task_group(heads, self._workers.count)
        return Pages(
            address=self.cache[:, self.layout[heads].start :].data_ptr(),
            page_stride=self.layout.elements,
            head_stride=0 if heads.latent else self._head_elements(heads),
            table=self.layout[heads].table,
            kv_heads=heads.queries // group,
            group=group,
            size=heads.size,
            value_size=heads.value_size,
            padded_values=self._stored_values(heads),
            kind=KINDS[self.precision.cache_dtype],
            left_kind=SHORT if self.precision.int8_cache else KINDS[self._operand],
        )

    def _ring(self, owner: Convolution | Recurrence) -> remember.Ring:
        address = self.rings[:, self._ring_starts[owner] :].data_ptr()
        return remember.Ring(address, self.ring_elements, *owner.ring_shape)

    def _recording(self, chain: Callable[[], Buffer]) -> tuple[Program, Buffer]:
        self._instructions, self._outputs_only = [], False
        result = chain()
        return Program(self._instructions, self._context), result

    def _record(self, kernel: ModuleType, **arguments: Any) -> None:
        self._instructions.append(Instruction(kernel, kernel.Arguments(**arguments)))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _view(x: Buffer | None) -> View:
    return x.view if x else View()


def _float_view(x: Buffer) -> View:
    if x.memory.dtype != torch.float32:
        raise TypeError("this operation cannot take rows that were rounded for a linear layer")
    return x.view
