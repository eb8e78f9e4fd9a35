"""Linear layers in Triton, for what cuBLAS does worse or not at all: few rows, packed weights,
experts.
"""

import triton
import triton.language as tl

from runtime.cuda.rowwise import activate
from runtime.cuda.unpacking import Fields, unpack


@triton.jit(do_not_specialize=["rows"])
def product(
    x: tl.tensor,
    weight: tl.tensor,  # [experts * width, depth], unless it is packed
    fields: Fields,
    bias: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,  # see `experts.group`; without them, each of the HEADS takes every row
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,  # of a packed weight
    REPEATS: tl.constexpr,  # how many rows of `out` come from each row of `x`
    HEADS: tl.constexpr,  # which lie side by side in a row of `x` and of `out`
    SCALE: tl.constexpr,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ADD: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
) -> None:
    column = tl.minimum(tl.program_id(1) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK), width - 1)
    if GATED:  # Each gate is taken beside the column that it multiplies.
        column = column // 2 + column % 2 * (width // 2)
    if routes is not None:
        own = routes + tl.program_id(2) * (rows + 2)
        column, rows = column + tl.load(own) * width, tl.load(own + 1)
    if HEADS > 1:
        column += tl.program_id(2) * width
    if GATED:
        width //= 2
    BLOCK: tl.constexpr = COLUMN_BLOCK // 2 if GATED else COLUMN_BLOCK
    target = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = weight + column[:, None].to(tl.int64) * depth
    for first in range(tl.program_id(0) * ROW_BLOCK, rows, tl.num_programs(0) * ROW_BLOCK):
        row = first + tl.arange(0, ROW_BLOCK)
        real = row < rows
        if routes is not None:
            row = tl.load(own + 2 + row, real, 0)
        if HEADS > 1:
            row = row * HEADS + tl.program_id(2)
        inputs = x + (row // REPEATS)[None, :].to(tl.int64) * depth
        # The weights are the left side, which is the one that tensor cores take from registers.
        sums = tl.zeros([COLUMN_BLOCK, ROW_BLOCK], tl.float32)
        for start in range(0, depth, DEPTH_BLOCK):
            at = start + tl.arange(0, DEPTH_BLOCK)
            if FORMAT is None:
                left = tl.load(weights + at[None, :], at[None, :] < depth, 0)
            else:
                left = unpack(weight, fields, column.to(tl.int64), start, FORMAT, DEPTH_BLOCK)
            right = tl.load(inputs + at[:, None], (at[:, None] < depth) & real[None, :], 0)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
        result = tl.trans(sums)
        if bias is not None:
            result += tl.load(bias + column)[None, :]
        if GATED:
            gates, ups = tl.split(tl.reshape(result, [ROW_BLOCK, BLOCK, 2]))
            result = activate(gates, ups, FUNCTION, LIMIT, ALPHA)
        if SCALE != 1:
            result *= SCALE
        place = out + row[:, None].to(tl.int64) * width + target
        inside = real[:, None] & (target < width)
        if ADD:
            result += tl.load(place, inside, 0)
        tl.store(place, result, inside)
