"""Linear layers in Triton, for what cuBLAS does worse or not at all: few rows, int8, experts."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def product(
    x: tl.tensor,
    weight: tl.tensor,  # [experts * width, depth]; if it is int8, it is widened in registers
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,  # see `route`; without them there is one expert, which takes every row
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    REPEATS: tl.constexpr,  # how many rows of `out` come from each row of `x`
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
) -> None:
    column = tl.minimum(tl.program_id(1) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK), width - 1)
    if GATED:  # each gate is taken beside the column that it multiplies
        width //= 2
        column = column // 2 + column % 2 * width
    if routes is not None:
        own = routes + tl.program_id(2) * (rows + 2)
        column, rows = column + tl.load(own) * width, tl.load(own + 1)
    BLOCK: tl.constexpr = COLUMN_BLOCK // 2 if GATED else COLUMN_BLOCK
    target = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = weight + column[:, None].to(tl.int64) * depth
    for first in range(tl.program_id(0) * ROW_BLOCK, rows, tl.num_programs(0) * ROW_BLOCK):
        row = first + tl.arange(0, ROW_BLOCK)
        real = row < rows
        if routes is not None:
            row = tl.load(own + 2 + row, real, 0)
        inputs = x + (row // REPEATS)[None, :].to(tl.int64) * depth
        # The weights are the left side, which is the one that tensor cores take from registers.
        sums = tl.zeros([COLUMN_BLOCK, ROW_BLOCK], tl.float32)
        for start in range(0, depth, DEPTH_BLOCK):
            at = start + tl.arange(0, DEPTH_BLOCK)
            left = tl.load(weights + at[None, :], at[None, :] < depth, 0)
            right = tl.load(inputs + at[:, None], (at[:, None] < depth) & real[None, :], 0)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
        result = tl.trans(sums)
        if scales is not None:
            result *= tl.load(scales + column)[None, :]
        if bias is not None:
            result += tl.load(bias + column)[None, :]
        if GATED:
            gates, ups = tl.split(tl.reshape(result, [ROW_BLOCK, BLOCK, 2]))
            result = gates * tl.sigmoid(gates) * ups
        place = out + row[:, None].to(tl.int64) * width + target
        inside = real[:, None] & (target < width)
        if ADD:
            result += tl.load(place, inside, 0)
        tl.store(place, result, inside)


@triton.jit(do_not_specialize=["count"])
def route(
    choices: tl.tensor,  # [count]: for each row, its expert
    routes: tl.tensor,  # [programs, 2 + count]: an expert, how many rows it takes, and those rows
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each expert; or if rows are fewer, for each row that is its expert's first."""
    program, by_row = tl.program_id(0), count < EXPERTS
    expert = tl.load(choices + program, by_row, program).to(tl.int32)
    own, taken, first = routes + program * (count + 2), 0, count
    for start in range(0, count, BLOCK):
        row = start + tl.arange(0, BLOCK)
        chosen = tl.load(choices + row, row < count, -1) == expert
        tl.store(own + 1 + taken + tl.cumsum(chosen.to(tl.int32), 0), row, chosen)
        taken += tl.sum(chosen.to(tl.int32))
        first = tl.minimum(first, tl.min(tl.where(chosen, row, count)))
    tl.store(own, expert)
    tl.store(own + 1, tl.where(by_row & (first != program), 0, taken))
