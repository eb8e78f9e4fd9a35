"""The part of latent attention's scores that comes from the values; see `Heads.latent`.

Values lie in their page with a column for each dimension, and this product needs one for each
token. So each page is transposed into scratch, once for all the queries that read it.

Throughout, `op` is the `Arguments` of the `attend` kernel.
"""

from typing import Any

from runtime.batch import PAGE_SIZE
from runtime.cpu.codes import LARGEST_QUERY, encode
from runtime.cpu.machine import Pointer, is_byte, kernel, pointer
from runtime.cpu.pages import Pages, scales_after, values_after
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import Grid, multiply, quarters
from runtime.cpu.transposing import transpose
from runtime.cpu.vectors import load, splat, store
from runtime.cpu.views import floats

QUERY_GAP = 32  # Queries a power of two apart would compete for one cache set.
# A query's row of products with one page is followed by the scale of its int16 codes.
SCALE = PAGE_SIZE
PRODUCT_STRIDE = PAGE_SIZE + LANES


def latent_scratch_size(queries: int, padded_values: int) -> int:
    return PAGE_SIZE * padded_values + queries * (PRODUCT_STRIDE + padded_values + QUERY_GAP)


@kernel
def _gather_queries(
    op: Any, head: int, first_row: int, count: int, queries: Grid, products: Pointer
) -> None:
    group, size = op.pages.group, op.pages.value_size
    for query in range(count):
        row, member = divmod(query, group)
        given = floats(op.latent_queries, first_row + row) + (head * group + member) * size
        own = queries.start + query * queries.stride
        if is_byte(op.pages.kind):
            products[query * PRODUCT_STRIDE + SCALE] = encode(given, size, LARGEST_QUERY, own)
        else:
            for at in range(0, size, LANES):
                store(own + at, load(given + at))


@kernel
def _add_products(pages: Pages, keys: Pointer, products: Pointer, count: int, scores: Grid) -> None:
    _, value_scales = scales_after(pages, keys)
    for query in range(count):
        own, target = products + query * PRODUCT_STRIDE, scores.start + query * scores.stride
        for at in range(0, PAGE_SIZE, LANES):
            part = load(own + at)
            if is_byte(pages.kind):
                part = part * (load(value_scales + at) * splat(own[SCALE]))
            store(target + at, load(target + at) + part)


@kernel
def add_latent_scores(
    op: Any,
    head: int,
    rows: tuple[int, int],
    addresses: Pointer,
    page_range: tuple[int, int],
    scores: Grid,
    scratch: Pointer,
) -> None:
    """`addresses` has each page's keys, and one more page's to fetch ahead. A stale token spoils
    only its own scores, which the caller hides.
    """
    pages, (first, last) = op.pages, rows
    count, size, width = (last - first) * pages.group, pages.value_size, pages.padded_values
    transposed = Grid(pointer(scratch, pages.kind), PANEL * width)
    products = Grid(scratch + PAGE_SIZE * width, PRODUCT_STRIDE)
    rest = products.start + count * PRODUCT_STRIDE
    queries = Grid(pointer(rest, pages.left_kind), width + QUERY_GAP)
    _gather_queries(op, head, first, count, queries, products.start)
    for page in range(*page_range):
        keys = pointer(addresses[page], pages.kind)
        transpose(values_after(pages, keys), PAGE_SIZE, width, transposed.start)
        following = values_after(pages, pointer(addresses[page + 1], pages.kind))
        ahead = quarters(following, PAGE_SIZE * width)
        multiply(queries, count, transposed, PAGE_SIZE // PANEL, size, products, False, ahead)
        own = Grid(scores.start + page * PAGE_SIZE, scores.stride)
        _add_products(pages, keys, products.start, count, own)
