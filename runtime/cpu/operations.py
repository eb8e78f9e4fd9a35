"""The operations on CPU. Calling one records an instruction; the recording is replayed each step.

Activations are buffers with room for the largest batch. The residual stream and the results of
linears are float32; what feeds a product is of the `operand` type.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.architecture import Architecture
from runtime.batch import PAGE_SIZE, Batch
from runtime.cpu import attention
from runtime.cpu.arena import Arena, round_up
from runtime.cpu.instructions import FIELDS, INSTRUCTION, Code, Context, Sizes
from runtime.cpu.linear import TASK_COLUMNS
from runtime.cpu.machine import BFLOAT, FLOAT
from runtime.cpu.program import Workers
from runtime.cpu.target import LANES, PAIRED_OPERANDS, PANEL
from runtime.operations import Matrix, Operations

KINDS = {torch.float32: FLOAT, torch.bfloat16: BFLOAT}
ROW_GAP = 32  # rows a power of two apart would compete for one cache set
NO_WINDOW = 1 << 40


class CpuOperations(Operations):
    def __init__(self, architecture: Architecture, dtype: torch.dtype, max_rows: int, threads: int):
        super().__init__(architecture, dtype, torch.device("cpu"))
        self._max_rows = max_rows
        self._threads = threads
        self._operand = dtype if PAIRED_OPERANDS else torch.float32
        self._padded_head = round_up(architecture.head_size, PANEL)
        self._arena = Arena()
        self._buffers: dict[tuple[Code, int, torch.dtype, int], Tensor] = {}
        self._instructions: list[tuple[int, ...]] = []
        self._outputs_only = False

    @property
    def page_shape(self) -> tuple[int, ...]:
        model = self.architecture
        return model.layers, model.kv_heads, PAGE_SIZE * (model.head_size + self._padded_head)

    def allocate_cache(self, pages: int) -> None:
        self.cache = Arena().zeros(pages, *self.page_shape, dtype=self.dtype)

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weight.shape
        width, depth = round_up(outputs, TASK_COLUMNS), round_up(inputs, 2)
        if (width, depth) != weight.shape:
            weight = functional.pad(weight, (0, depth - inputs, 0, width - outputs))
        lanes = weight.to(self.dtype).view(torch.int32).view(width // PANEL, PANEL, -1).mT
        panels = self._arena.zeros(*lanes.shape, dtype=torch.int32).copy_(lanes)
        if bias is not None:
            bias = self.vector(functional.pad(bias, (0, width - outputs)))
        return Matrix(panels, bias, outputs)

    def gated_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        def interleave(halves: Tensor) -> Tensor:
            halves = halves.view(2, len(weight) // 2, -1)
            if missing := -halves.shape[1] % LANES:
                halves = functional.pad(halves, (0, 0, 0, missing))
            return halves.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 2)

        return self.matrix(interleave(weight), None if bias is None else interleave(bias)[:, 0])

    def vector(self, weight: Tensor) -> Tensor:
        return self._arena.zeros(*weight.shape, dtype=torch.float32).copy_(weight)

    def runner(self, forward: Callable[[], Tensor]) -> Callable[[Batch], Tensor]:
        model = self.architecture
        self._instructions, self._outputs_only = [], False
        logits = forward()
        program = np.array(self._instructions, INSTRUCTION)
        heads = model.heads, model.kv_heads, model.head_size, self._padded_head
        sizes = Sizes(*heads, self.cache.stride(0), float(model.norm_epsilon))
        room = attention.scratch_size(model.heads // model.kv_heads, self._padded_head)
        room = round_up(max(room, self._max_rows * TASK_COLUMNS), 1024)
        scratch = self._arena.zeros(self._threads, room, dtype=torch.float32)
        workers = Workers([own.data_ptr() for own in scratch])
        kinds = KINDS[self.dtype], KINDS[self._operand]

        def run(batch: Batch) -> Tensor:
            if len(batch.tokens) > self._max_rows:
                raise ValueError(f"a batch of {len(batch.tokens)} rows exceeds {self._max_rows}")
            cos, sin = (half.numpy() for half in self.rotation(batch))
            workers.run(program, Context(batch, cos, sin, sizes, len(scratch), *kinds))
            return logits[: len(batch.outputs)]

        return run

    def embed(self, table: Matrix) -> Tensor:
        width = self.architecture.hidden_size
        hidden = self._buffer(Code.EMBED, width, torch.float32)
        return self._record(Code.EMBED, hidden, hidden, **self._fields(table) | {"width": width})

    def norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        normed = self._buffer(Code.NORM, len(weight), self._operand)
        return self._record(Code.NORM, hidden, normed, weight=weight.data_ptr(), width=len(weight))

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        out = self._buffer(Code.LINEAR, matrix.outputs, torch.float32) if add_to is None else add_to
        return self._record(Code.LINEAR, x, out, accumulate=out is add_to, **self._fields(matrix))

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        inner = self._buffer(Code.GATED, matrix.outputs // 2, self._operand)
        return self._record(Code.GATED, x, inner, **self._fields(matrix))

    def rotate_and_store(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        model = self.architecture
        queries = self._buffer(Code.ROTATE, model.heads * model.head_size, self._operand)
        cache = self.cache[0, layer].data_ptr()
        return self._record(Code.ROTATE, qkv, queries, cache=cache, weight=_address(head_norms))

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        mixed = self._buffer(Code.ATTEND, queries.shape[1], self._operand)
        cache, window = self.cache[0, layer].data_ptr(), self.architecture.windows[layer]
        return self._record(Code.ATTEND, queries, mixed, cache=cache, window=window or NO_WINDOW)

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._outputs_only = True
        kept = self._buffer(Code.KEEP, x.shape[1], x.dtype, owner=x.data_ptr())
        source, target = x.view(torch.int16), kept.view(torch.int16)
        self._record(Code.KEEP, source, target, width=source.shape[1])
        return kept

    def _buffer(self, code: Code, width: int, dtype: torch.dtype, owner: int = 0) -> Tensor:
        """Layers share buffers: a result is used before the next layer's like it is written."""
        key = code, width, dtype, owner
        if key not in self._buffers:
            stride = round_up(width, TASK_COLUMNS) + ROW_GAP
            self._buffers[key] = self._arena.zeros(self._max_rows, stride, dtype=dtype)[:, :width]
        return self._buffers[key]

    def _fields(self, matrix: Matrix) -> dict[str, int]:
        panels, lanes, _ = matrix.weight.shape
        return {
            "weight": matrix.weight.data_ptr(),
            "bias": _address(matrix.bias),
            "depth": lanes * 4 // self.dtype.itemsize,
            "width": panels * PANEL,
        }

    def _record(self, code: Code, source: Tensor, target: Tensor, **fields: int) -> Tensor:
        fields |= {"code": code, "outputs_only": self._outputs_only}
        fields |= {"source": source.data_ptr(), "source_stride": source.stride(0)}
        fields |= {"target": target.data_ptr(), "target_stride": target.stride(0)}
        self._instructions.append(tuple(fields.get(name, 0) for name in FIELDS))
        return target


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
