"""Fits a checkpoint's groups, which may be of any size, to the sizes that the kernels take."""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from runtime.weights.files import take_rows
from runtime.weights.packed import LARGEST_GROUP, STRIP, Layout, Packed
from runtime.weights.quantized.bits import compact

_BLOCKS = range(LARGEST_GROUP, 0, -STRIP)
_GROUPS = (*_BLOCKS, 16)


@lru_cache
def fitted(stored: Layout, inputs: int) -> Layout | None:
    """The smallest legal layout that holds the same values, if any does."""

    def dividing(size: int, sizes: tuple[int, ...] | range) -> list[int]:
        return [each for each in sizes if size >= inputs or size % each == 0]

    layouts = [
        replace(stored, group=group, block=block)
        for group in dividing(stored.group, _GROUPS)
        for block in (dividing(stored.block, _BLOCKS) if stored.block else [0])
        if block % group == 0
    ]
    return min(layouts, key=lambda layout: layout.row_bytes(inputs), default=None)


def regroup(packed: Packed, layout: Layout) -> Packed:
    """Repeats scales, zeros and factors for the smaller groups and blocks of `layout`."""
    fields = dict(packed.fields)
    for name, field in layout.fields.items():
        if field != (stored := packed.layout.fields[name]):
            starts = torch.arange(0, packed.codes.shape[1], field.inputs)
            fields[name] = take_groups(fields[name], starts // stored.inputs)
    return Packed(layout, packed.codes, fields)


def take_groups(field: Tensor, groups: Tensor) -> Tensor:
    """A column for each of these groups."""
    return compact(take_rows(field.T, groups).T)
