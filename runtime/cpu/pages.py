"""How a layer's keys and values lie in a page, and which pages a sequence has.

One head's part of a page holds its keys, then its values, each as panels for `multiply`: keys
with a column for each token, values with a column for each dimension. In an int8 cache the keys'
scales follow, and then the values'.
"""

from typing import NamedTuple

from runtime.batch import PAGE_SIZE, Batch
from runtime.cpu.instructions import Address
from runtime.cpu.machine import FLOAT, Kind, Pointer, kernel, pointer


class Pages(NamedTuple):
    """One layer's part of the cache."""

    address: Address  # in page 0
    page_stride: int
    head_stride: int  # 0 if the heads are parts of one group; see `attend.task_group`
    table: int  # see `paging.Place`
    kv_heads: int
    group: int  # queries for each kv head
    size: int
    value_size: int
    padded_values: int  # to whole panels
    kind: Kind
    left_kind: Kind  # of the queries and weights that keys and values are multiplied by


@kernel
def page_of(pages: Pages, batch: Batch, span: int, index: int) -> int:
    """A page that is only fetched ahead may lie outside the span's table. The nearest will do."""
    if pages.table:
        row = min(max(index - batch.first_windows[span], 0), batch.window_tables.shape[1] - 1)
        return int(batch.window_tables[span, row, pages.table - 1])
    return int(batch.page_tables[span, min(index, batch.page_tables.shape[1] - 1)])


@kernel
def head_keys(pages: Pages, page: int, head: int) -> Pointer:
    offset = page * pages.page_stride + head * pages.head_stride
    return pointer(pages.address, pages.kind) + offset


@kernel
def values_after(pages: Pages, keys: Pointer) -> Pointer:
    return keys + PAGE_SIZE * pages.size


@kernel
def scales_after(pages: Pages, keys: Pointer) -> tuple[Pointer, Pointer]:
    """The keys' and the values', by token."""
    key_scales = pointer(keys + PAGE_SIZE * (pages.size + pages.padded_values), FLOAT)
    return key_scales, key_scales + PAGE_SIZE
