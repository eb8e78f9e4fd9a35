"""The operations on CPU. Calling one records an instruction; the recording is replayed each step.

Activations are buffers with room for the largest batch. The residual stream and the results of
linears are float32; what feeds a product is of the `operand` type.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.batch import Batch, Span, flatten
from runtime.cpu import attention
from runtime.cpu.arena import Arena, round_up
from runtime.cpu.instructions import FIELDS, INSTRUCTION, Code, Context
from runtime.cpu.linear import TASK_COLUMNS
from runtime.cpu.machine import BFLOAT, FLOAT
from runtime.cpu.program import Workers
from runtime.cpu.target import LANES, PAIRED_OPERANDS, PANEL
from runtime.operations import Geometry, Heads, Matrix, Operations, Precision, Runner, quantize

KINDS = {torch.float32: FLOAT, torch.bfloat16: BFLOAT}
ROW_GAP = 32  # rows a power of two apart would compete for one cache set
NO_WINDOW = 1 << 40


class CpuOperations(Operations):
    def __init__(
        self, geometry: Geometry, precision: Precision, max_rows: int, threads: int
    ) -> None:
        super().__init__(geometry, precision, torch.device("cpu"))
        self._max_rows = max_rows
        self._operand = self.dtype if PAIRED_OPERANDS else torch.float32
        self._arena = Arena()
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}
        self._instructions: list[tuple[float, ...]] = []
        self._outputs_only = False
        self._sinks = [
            h.sinks if h.sinks is None else self.vector(h.sinks) for h in geometry.layers
        ]
        rooms = (attention.scratch_size(h.group, round_up(h.size, PANEL)) for h in geometry.layers)
        room = round_up(max([max_rows * TASK_COLUMNS, *rooms]), 1024)
        self._workers = Workers(self._arena.zeros(threads, room, dtype=torch.float32).numpy())
        self.begin(flatten([Span([0], 0, [0], 0)]))

    def _cached_width(self, heads: Heads) -> int:
        return heads.size + round_up(heads.size, PANEL)

    def allocate_cache(self, pages: int) -> None:
        self._cache_arena = Arena()
        self.cache = self._cache_arena.zeros(pages, self.page_elements, dtype=self.dtype)

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, exact: bool = False) -> Matrix:
        outputs, inputs = weight.shape
        width, depth = round_up(outputs, TASK_COLUMNS), round_up(inputs, 2)
        if (width, depth) != weight.shape:
            weight = functional.pad(weight, (0, depth - inputs, 0, width - outputs))
        if bias is not None:
            bias = self.vector(functional.pad(bias, (0, width - outputs)))
        if self.int8 and not exact:
            rounded, scales = quantize(weight)
            return Matrix(self._panels(rounded, torch.int16), bias, outputs, self.vector(scales))
        return Matrix(self._panels(weight.to(self.dtype), torch.int32), bias, outputs)

    def _panels(self, weight: Tensor, lane: torch.dtype) -> Tensor:
        """[panels, depth / steps, PANEL, steps], where a lane holds `steps` of one column."""
        lanes = weight.contiguous().view(lane).unflatten(0, (-1, PANEL)).mT
        packed = self._arena.zeros(*lanes.shape, dtype=lane).copy_(lanes)
        return packed.view(weight.dtype).unflatten(2, (PANEL, -1))

    def gated_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        def interleave(halves: Tensor) -> Tensor:
            halves = halves.view(2, len(weight) // 2, -1)
            if missing := -halves.shape[1] % LANES:
                halves = functional.pad(halves, (0, 0, 0, missing))
            return halves.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 2)

        return self.matrix(interleave(weight), None if bias is None else interleave(bias)[:, 0])

    def vector(self, weight: Tensor) -> Tensor:
        return self._arena.zeros(*weight.shape, dtype=torch.float32).copy_(weight)

    def begin(self, batch: Batch) -> None:
        if len(batch.tokens) > self._max_rows:
            raise ValueError(f"a batch of {len(batch.tokens)} rows exceeds {self._max_rows}")
        cos, sin = (half.numpy() for half in self.rotation(torch.from_numpy(batch.positions)))
        kinds = KINDS[self.dtype], KINDS[self._operand]
        self._context = Context(batch, cos, sin, len(batch.tokens), self._workers.count, *kinds)

    def runner(self, forward: Callable[[], Tensor]) -> Runner:
        program, logits = self._recording(forward)

        def run(batch: Batch) -> Tensor:
            self.begin(batch)
            self._workers.run(program, self._context)
            return logits[: len(batch.outputs)]

        return run

    def at_once(self, chain: Callable[[Tensor], Tensor], x: Tensor, *, product: bool) -> Tensor:
        staged = self._buffer("staged", x.shape[1], self._operand if product else torch.float32)
        program, result = self._recording(lambda: chain(staged))
        out = x.new_empty(len(x), result.shape[1])
        for source, target in zip(x.split(self._max_rows), out.split(self._max_rows), strict=True):
            staged[: len(source)] = source
            self._workers.run(program, self._context._replace(rows=len(source)))
            target.copy_(result[: len(source)])
        return out

    def embed(self, table: Matrix, width: int) -> Tensor:
        hidden = self._buffer("hidden", width, torch.float32)
        return self._record(Code.EMBED, hidden, hidden, **_fields(table) | {"width": width})

    def norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        normed = self._buffer("normed", len(weight), self._operand)
        return self._record(Code.NORM, hidden, normed, weight=weight.data_ptr(), width=len(weight))

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        out = self._buffer("product", matrix.outputs, torch.float32) if add_to is None else add_to
        return self._product(Code.LINEAR, x, matrix, out, accumulate=out is add_to)

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        inner = self._buffer("gated", matrix.outputs // 2, self._operand)
        return self._product(Code.GATED, x, matrix, inner)

    def rotate_and_store(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        heads = self.geometry.layers[layer]
        queries = self._buffer("queries", heads.queries * heads.size, self._operand)
        return self._record(
            Code.ROTATE, qkv, queries, weight=_address(head_norms), **self._heads(layer)
        )

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        mixed = self._buffer("mixed", queries.shape[1], self._operand)
        return self._record(
            Code.ATTEND, queries, mixed, bias=_address(self._sinks[layer]), **self._heads(layer)
        )

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._outputs_only = True
        kept = self._buffer(f"outputs of {x.data_ptr()}", x.shape[1], x.dtype)
        source, target = x.view(torch.int16), kept.view(torch.int16)
        self._record(Code.KEEP, source, target, width=source.shape[1])
        return kept

    def _product(self, code: Code, x: Tensor, matrix: Matrix, out: Tensor, **fields: int) -> Tensor:
        fields |= _fields(matrix)
        if matrix.scales is not None:
            fields["row_scales"] = self._buffer("row scales", 1, torch.float32).data_ptr()
            x = self._record(
                Code.QUANTIZE, x, self._buffer("integers", x.shape[1], torch.int16), **fields
            )
        return self._record(code, x, out, **fields)

    def _buffer(self, role: str, width: int, dtype: torch.dtype) -> Tensor:
        """Layers share buffers: a result is used before the next layer's like it is written."""
        key = role, width, dtype
        if key not in self._buffers:
            stride = round_up(width, TASK_COLUMNS) + ROW_GAP
            self._buffers[key] = self._arena.zeros(self._max_rows, stride, dtype=dtype)[:, :width]
        return self._buffers[key]

    def _heads(self, layer: int) -> dict[str, float]:
        heads = self.geometry.layers[layer]
        return {
            "cache": self.cache.data_ptr() + self._layer_starts[layer] * self.dtype.itemsize,
            "page_stride": self.page_elements,
            "kv_heads": heads.kv,
            "group": heads.group,
            "head_size": heads.size,
            "width": round_up(heads.size, PANEL),
            "window": heads.window or NO_WINDOW,
            "scale": heads.scale,
            "softcap": heads.softcap,
        }

    def _recording(self, chain: Callable[[], Tensor]) -> tuple[np.ndarray, Tensor]:
        self._instructions, self._outputs_only = [], False
        result = chain()
        return np.array(self._instructions, INSTRUCTION), result

    def _record(self, code: Code, source: Tensor, target: Tensor, **fields: float) -> Tensor:
        fields |= {
            "code": code,
            "outputs_only": self._outputs_only,
            "epsilon": self.geometry.norm_epsilon,
        }
        fields |= {"source": source.data_ptr(), "source_stride": source.stride(0)}
        fields |= {"target": target.data_ptr(), "target_stride": target.stride(0)}
        self._instructions.append(tuple(fields.get(name, 0) for name in FIELDS))
        return target


def _fields(matrix: Matrix) -> dict[str, int]:
    panels, lanes, _, steps = matrix.weight.shape
    addresses = {name: _address(getattr(matrix, name)) for name in ("weight", "bias", "scales")}
    return addresses | {"depth": lanes * steps, "width": panels * PANEL}


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
