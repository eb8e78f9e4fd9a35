"""The operations on CUDA: cuBLAS for large products, Triton for the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from runtime.batch import PAGE_SIZE, Batch
from runtime.cuda import attention, experts, linear, recurrent, rotation, rowwise, tiles, unpacking
from runtime.cuda.blocks import FEW_ROWS, Blocks, Tuning, block_for
from runtime.cuda.graphs import Graphs
from runtime.cuda.packing import Shape, pack, sections
from runtime.geometry import IDENTITY, Activation, Convolution, Geometry, Heads, Recurrence, Routing
from runtime.int8_cache import SCALE_BYTES
from runtime.operations import HeadNorms, Matrix, Precision, Runner
from runtime.reference import DeviceBatch, TorchOperations

ROW_BLOCK = 1024  # columns for each program of a kernel that works element by element
UNPACKING_BLOCK = 16, 256
STATE_BLOCK = 2048  # elements of a recurrent state for each program, which keeps them in registers


class CudaRoutes(NamedTuple):
    table: Tensor  # see `experts.group`
    choices: int


def _launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    if all(grid):
        kernel[grid](**arguments)


def _target(x: Tensor, width: int, in_place: bool, add_to: Tensor | None) -> Tensor:
    if add_to is not None:
        return add_to
    return x if in_place else x.new_empty(len(x), width)


def _activation(activation: Activation) -> dict[str, float]:
    return {
        "FUNCTION": int(activation.function),
        "LIMIT": activation.limit,
        "ALPHA": activation.alpha,
    }


class CudaOperations(TorchOperations):
    def __init__(self, geometry: Geometry, precision: Precision, device: torch.device) -> None:
        super().__init__(geometry, precision, device)
        self._tuning = Tuning(geometry, self.dtype, device)
        self._tables = 1 + self.layout.sliding.pages
        self._absent = torch.zeros(1, 1, device=device)  # for a pointer that a kernel never reads

    def begin(self, batch: Batch) -> None:
        tiling = self._tiling(batch, len(batch.tokens))
        shape = Shape(len(batch.tokens), len(batch.outputs), int(tiling.parts.sum()), self._tables)
        self._unpack(self.upload(pack(batch, tiling, shape)), shape)

    def runner(self, forward: Callable[[], Tensor]) -> Runner:
        def padded(packed: Tensor, shape: Shape) -> Tensor:
            self._unpack(packed, shape)
            return forward()

        graphs = Graphs(padded, self._most_parts, self._tables, self.device)
        eager = super().runner(forward)

        def run(batch: Batch) -> Tensor:
            if shape := graphs.shape_for(batch):
                tiling = self._tiling(batch, shape.rows)
                if tiling.parts.sum() <= shape.parts:
                    self.has_graphs = True
                    return graphs.replay(pack(batch, tiling, shape), shape)[: len(batch.outputs)]
            return eager(batch)

        return run

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        *,
        groups: int = 1,
        in_place: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        out, size = _target(x, x.shape[1], in_place, add_to), x.shape[1] // groups
        _launch(
            rowwise.norm,
            (len(x), groups),
            source=x,
            weight=weight,
            target=out,
            source_stride=x.stride(0),
            target_stride=out.stride(0),
            epsilon=epsilon,
            SIZE=size,
            ADD=out is add_to,
            BLOCK=block_for(size),
            num_warps=min(8, cdiv(block_for(size), 256)),
        )
        return out

    def activate(
        self,
        x: Tensor,
        activation: Activation,
        *,
        times: Tensor | None = None,
        scale: float = 1.0,
        in_place: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        width = (x if times is None else times).shape[1]
        out = _target(x, width, in_place, add_to)
        _launch(
            rowwise.pointwise,
            (len(x), cdiv(width, ROW_BLOCK)),
            source=x,
            times=times,
            target=out,
            source_stride=x.stride(0),
            times_stride=0 if times is None else times.stride(0),
            target_stride=out.stride(0),
            scale=float(scale),
            WIDTH=width,
            SOURCE_STEP=int(x.shape[1] > 1),
            ADD=out is add_to,
            BLOCK=ROW_BLOCK,
            **_activation(activation),
        )
        return out

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        scale: float = 1.0,
        add_to: Tensor | None = None,
        routes: CudaRoutes | None = None,
    ) -> Tensor:
        rows = routes.choices if routes else len(x)
        blocks: Blocks | None
        if routes:
            blocks = self._tuning.routed(rows // max(len(routes.table), 1), matrix)
        elif not (blocks := self._tuning.product(rows, matrix)):
            return super().linear(x, matrix, scale=scale, add_to=add_to)
        width = matrix.outputs // 2 if matrix.gate else matrix.outputs
        out = x.new_empty(rows, width) if add_to is None else add_to
        self._product(x, matrix, out, blocks, scale, add=out is add_to, routes=routes)
        return out

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not self._tuning.product(len(x), matrix):
            return super().linear_by_head(x, matrix)
        out = x.new_empty(len(x), matrix.experts * matrix.outputs)
        self._product(x, matrix, out, self._tuning.routed(len(x), matrix))
        return out

    def rotate_and_store(
        self,
        heads: Heads,
        queries: Tensor,
        keys: Tensor | None = None,
        values: Tensor | None = None,
        *,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        out, block = queries.new_empty(len(queries), heads.queries * heads.size), 8
        programs = cdiv(heads.queries, block) + (0 if keys is None else cdiv(heads.kv, block))
        keys, values = (queries if x is None else x for x in (keys, values))
        cos, sin = self._angles(heads) or (self._absent, self._absent)
        _launch(
            rotation.rotate_and_store,
            (len(queries), programs),
            queries=queries,
            keys=keys,
            values=values,
            out=out,
            slots=self.rows.slots[self.layout[heads].table],
            cosines=cos,
            sines=sin,
            query_scales=self.rows.rotation.query_scales,
            norms=norms.weights if norms else self._absent,
            epsilon=norms.epsilon if norms else 0.0,
            QUERY_STRIDE=queries.stride(0),
            KEY_STRIDE=keys.stride(0),
            VALUE_STRIDE=values.stride(0),
            ANGLE_STRIDE=cos.stride(0),
            HEADS=heads.queries,
            KV_HEADS=heads.kv,
            SIZE=heads.size,
            VALUE_SIZE=heads.value_size,
            PAIRS=cos.shape[1] if heads.rope else 0,
            NORMS=len(norms.weights) if norms else 0,
            HADAMARD_STAGES=self._hadamard_size(heads).bit_length() - 1,
            HEAD_BLOCK=block,
            SIZE_BLOCK=block_for(heads.size),
            VALUE_BLOCK=block_for(heads.value_size),
            **self._paging(heads),
        )
        return out

    def attend(
        self,
        heads: Heads,
        queries: Tensor,
        sinks: Tensor | None = None,
        latent_queries: Tensor | None = None,
    ) -> Tensor:
        own, rows, size = self._sections, len(queries), heads.value_size
        out, blocks = queries.new_empty(rows, heads.queries * size), self._tuning.attention(rows)
        means = queries.new_empty(self._parts, heads.queries, size, dtype=torch.float32)
        table, group = self.layout[heads].table, self._tuning.group(heads)
        shared = {
            "out": out,
            "means": means,
            "log_totals": means.new_empty(self._parts, heads.queries),
            "first_parts": own.first_parts,
            "HEADS": heads.queries,
            "VALUE_SIZE": size,
            "VALUE_BLOCK": block_for(size),
        }
        _launch(
            attention.attend,
            (heads.queries // group, self._tuning.tiles + min(rows, 3 * self._tuning.tiles)),
            queries=queries,
            latent_queries=None if latent_queries is None else latent_queries.contiguous(),
            positions=own.positions,
            work=own.work,
            sinks=sinks,
            window_page=table - 1,
            IN_WINDOW_PAGES=table > 0,
            TABLE_STRIDE=self.layout.sliding.pages if table else 1,
            SCALE=heads.scale,
            SOFTCAP=heads.softcap,
            WINDOW=heads.window or 0,
            KV_HEADS=heads.kv,
            GROUP=group,
            SIZE=heads.size,
            QUERY_BLOCK=blocks.sizes[0],
            KEY_BLOCK=blocks.sizes[1],
            SIZE_BLOCK=block_for(heads.size),
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            **self._paging(heads),
            **shared,
        )
        part_block, head_block = (32, 1) if rows <= FEW_ROWS else (4, 8)
        _launch(
            attention.combine,
            (rows, cdiv(heads.queries, head_block)),
            PART_BLOCK=part_block,
            HEAD_BLOCK=head_block,
            **shared,
        )
        return out

    def convolve(self, x: Tensor, convolution: Convolution, filters: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        _launch(
            recurrent.convolve,
            (len(x), cdiv(x.shape[1], ROW_BLOCK)),
            source=x,
            target=out,
            filters=filters,
            spans=self._sections.spans,
            SOURCE_STRIDE=x.stride(0),
            CHANNELS=convolution.channels,
            WIDTH=x.shape[1],
            TAPS=convolution.taps,
            FUNCTION=int(convolution.activation.function),
            BLOCK=ROW_BLOCK,
            **self._ring(convolution),
        )
        self._remember(x, convolution)
        return out

    def recur(self, x: Tensor, recurrence: Recurrence, parameters: Tensor) -> Tensor:
        # No program writes a padding row, which must not be left to hold a NaN.
        out, keys = x.new_zeros(len(x), recurrence.widths[2]), block_for(recurrence.key_size)
        columns = min(block_for(recurrence.value_size), max(STATE_BLOCK // keys, 1))
        _launch(
            recurrent.recur,
            (cdiv(recurrence.value_size, columns), recurrence.heads, len(self._sections.extents)),
            source=x,
            target=out,
            parameters=parameters,
            states=self.states[0, self._state_starts[recurrence] :],
            STATE_STRIDE=self.state_elements,
            WIDTH=x.shape[1],
            HEADS=recurrence.heads,
            KEY_HEADS=recurrence.key_heads,
            KEY_SIZE=recurrence.key_size,
            VALUE_SIZE=recurrence.value_size,
            DELTA_RULE=recurrence.delta_rule,
            KEY_BLOCK=keys,
            VALUE_BLOCK=columns,
            num_warps=1,  # Its sums then need no shared memory and no barrier.
            **self._ring(recurrence),
        )
        self._remember(x, recurrence)
        return out

    def choose(
        self, x: Tensor, router: Matrix, routing: Routing, parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Half precision would often tie two experts, so this product gives float32.
        logits = x.new_empty(len(x), routing.experts, dtype=torch.float32)
        self._product(x, router, logits, self._tuning.few_rows(router))
        weights = logits.new_empty(len(x), routing.chosen)
        choices = torch.empty_like(weights, dtype=torch.int32)
        _launch(
            experts.choose,
            (len(x),),
            logits=logits,
            parameters=parameters,
            choices=choices,
            weights=weights,
            BLOCK=block_for(routing.experts),
            num_warps=1,
            **{name.upper(): value for name, value in routing._asdict().items()},
        )
        return choices, weights

    def group(self, choices: Tensor, count: int) -> CudaRoutes:
        total = choices.numel()
        table = choices.new_empty(min(total, count), 2 + total, dtype=torch.int32)
        _launch(
            experts.group,
            (len(table),),
            choices=choices,
            routes=table,
            count=total,
            EXPERTS=count,
            BLOCK=ROW_BLOCK,
        )
        return CudaRoutes(table, total)

    def combine(
        self, x: Tensor, weights: Tensor, routes: CudaRoutes, add_to: Tensor | None = None
    ) -> Tensor:
        (rows, chosen), width = weights.shape, x.shape[1]
        out = x.new_empty(rows, width) if add_to is None else add_to
        _launch(
            experts.weighted_sum,
            (rows, cdiv(width, ROW_BLOCK)),
            source=x,
            weights=weights,
            target=out,
            WIDTH=width,
            CHOSEN=chosen,
            ADD=out is add_to,
            BLOCK=ROW_BLOCK,
        )
        return out

    def _rows_of(self, matrix: Matrix, rows: Tensor | slice, columns: range) -> Tensor:
        if not matrix.layout:
            return super()._rows_of(matrix, rows, columns)
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        height, depth = UNPACKING_BLOCK
        first_block, skipped = divmod(columns.start, depth)
        out = torch.empty(count, skipped + len(columns), dtype=self.dtype, device=self.device)
        _launch(
            unpacking.unpack_rows,
            (cdiv(count, height), cdiv(out.shape[1], depth)),
            weight=matrix.weight,
            chosen=None if isinstance(rows, slice) else rows,
            out=out,
            count=count,
            first=rows.start if isinstance(rows, slice) else 0,
            first_block=first_block,
            WIDTH=out.shape[1],
            ROW_BLOCK=height,
            DEPTH_BLOCK=depth,
            **unpacking.arguments(matrix),
        )
        return out[:, skipped:]

    def _paging(self, heads: Heads) -> dict[str, Any]:
        """Each tensor starts in page 0."""
        keys, values = self._pages(heads)
        return {
            "cache": keys.elements,
            "key_scales": keys.scales,
            "value_scales": values.scales,
            "PAGE_STRIDE": self.layout.elements,
            "SCALE_STRIDE": self.layout.elements // SCALE_BYTES,
            "PAGE": PAGE_SIZE,
        }

    def _ring(self, owner: Convolution | Recurrence) -> dict[str, Any]:
        return {
            "rings": self.rings[0, self._ring_starts[owner] :],
            "extents": self._sections.extents,
            "positions": self._sections.positions,
            "SLOT_STRIDE": self.ring_elements,
            "LENGTH": owner.ring_shape[0],
        }

    def _remember(self, x: Tensor, owner: Convolution | Recurrence) -> None:
        _, width = owner.ring_shape
        _launch(
            recurrent.remember,
            (len(x), cdiv(width, ROW_BLOCK)),
            source=x,
            spans=self._sections.spans,
            SOURCE_STRIDE=x.stride(0),
            WIDTH=width,
            BLOCK=ROW_BLOCK,
            **self._ring(owner),
        )

    def _unpack(self, packed: Tensor, shape: Shape) -> None:
        own = self._sections = sections(packed, shape)
        turns = self.rotation(own.positions)
        self.rows = DeviceBatch(own.tokens, own.positions, own.slots, own.outputs, turns)
        self._parts, self._outputs_only = shape.parts, False

    def _tiling(self, batch: Batch, rows: int) -> tiles.Tiling:
        return tiles.cut(batch, self._tuning.tile_height(rows), self._tuning.tiles)

    def _most_parts(self, rows: int) -> int:
        """Enough unless prefixes branch very often; such a batch runs without a graph."""
        return 4 * rows + 2 * self._tuning.tiles * min(rows, self._tuning.tile_height(rows))

    def _product(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        blocks: Blocks,
        scale: float = 1.0,
        add: bool = False,
        routes: CudaRoutes | None = None,
    ) -> None:
        rows, (height, columns, depth) = len(out), blocks.sizes
        # An expert's programs loop if it has more than its share of the rows.
        groups = max(len(routes.table), 1) if routes else 1
        heads = 1 if routes else matrix.experts
        _launch(
            linear.product,
            (cdiv(rows, groups * height), cdiv(matrix.outputs, columns), groups * heads),
            x=x.contiguous(),
            weight=matrix.weight,
            bias=matrix.bias,
            out=out,
            routes=routes.table if routes else None,
            rows=rows,
            width=matrix.outputs,
            depth=matrix.inputs,
            REPEATS=rows // max(1, len(x)),
            HEADS=heads,
            SCALE=float(scale),
            GATED=matrix.gate is not None,
            ADD=add,
            ROW_BLOCK=height,
            COLUMN_BLOCK=columns,
            DEPTH_BLOCK=depth,
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            **unpacking.arguments(matrix),
            **_activation(matrix.gate or IDENTITY),
        )
