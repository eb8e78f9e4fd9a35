"""A quantised matrix in its file, and the steps that every format shares on the way out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runtime.weights.files import Entry
from runtime.weights.packed import Layout, Packed
from runtime.weights.quantized.bits import compact, select_columns
from runtime.weights.quantized.groups import fitted, regroup, take_groups

RowReader = Callable[[Tensor], Tensor]  # takes row numbers


@dataclass(frozen=True)
class StoredMatrix:
    """Like a `Packed`, but its groups may be of any size, and its rows are yet to be read."""

    layout: Layout
    codes: RowReader
    fields: dict[str, RowReader]

    def read(self, rows: Tensor) -> Tensor | Packed:
        fields = {name: compact(read(rows)) for name, read in self.fields.items()}
        packed = Packed(self.layout, self.codes(rows).contiguous(), fields)
        layout = fitted(self.layout, packed.codes.shape[1])
        return regroup(packed, layout) if layout else packed.unpack()

    def with_zeros(self, zeros: RowReader, rows: int) -> "StoredMatrix":
        """Symmetric formats store zeros too, and those are all alike."""
        least, most = zeros(torch.arange(rows)).aminmax()
        if least == most:
            return replace(self, layout=replace(self.layout, zero=int(least)))
        layout = replace(self.layout, zero=0, has_zeros=True)
        return StoredMatrix(layout, self.codes, self.fields | {"zeros": zeros})

    def with_g_idx(self, entry: Entry, inputs: int) -> "StoredMatrix":
        """`entry` has each input's group."""
        groups = entry.with_shape((inputs,)).with_type(torch.int32, torch.int64).mapped()
        in_order = torch.arange(inputs) // self.layout.group
        # compressed-tensors fills it with -1 where it is not used.
        if (groups == in_order).all() or (groups == -1).all():
            return self
        groups = groups.to(torch.int64, copy=True)
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise entry.misfit("it names a group that has no scale")
        order = groups.argsort(stable=True)
        if torch.equal(groups[order], in_order):
            layout = replace(self.layout, order=tuple(order.tolist()))
            return StoredMatrix(
                layout, lambda rows: select_columns(self.codes(rows), order), self.fields
            )

        def by_input(read: RowReader) -> RowReader:
            return lambda rows: take_groups(read(rows), groups)

        # The groups are uneven, so each input becomes a group of its own.
        fields = {name: by_input(read) for name, read in self.fields.items()}
        return StoredMatrix(replace(self.layout, group=1), self.codes, fields)
