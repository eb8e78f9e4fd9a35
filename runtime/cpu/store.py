"""Rotates queries and keys, and lays them and the values out for attention.

One head's part of a page holds its keys, then its values, each as panels for `multiply`: keys
with a column for each token, values with a column for each dimension. Queries lie as
[kv head, row, head within the group, head size], so those that read one kv head form a matrix.
"""

from runtime.batch import PAGE_SIZE
from runtime.cpu.instructions import Context, Instruction
from runtime.cpu.machine import FLOAT, Pointer, kernel, pointer
from runtime.cpu.rowwise import normalise
from runtime.cpu.target import PANEL
from runtime.cpu.tiles import panel_offset
from runtime.cpu.vectors import store_one


@kernel
def head_cache(op: Instruction, context: Context, page: int, head: int) -> Pointer:
    offset = page * op.page_stride + head * PAGE_SIZE * (op.head_size + op.width)
    return pointer(op.cache, context.stored) + offset


@kernel
def _rotate(op: Instruction, context: Context, row: int, head: Pointer, norm: int) -> None:
    if op.weight:
        weight = pointer(op.weight, FLOAT) + norm * op.head_size
        normalise(head, weight, head, op.head_size, op.epsilon)
    half = context.cos.shape[1]
    cos = pointer(context.cos.ctypes.data, FLOAT) + row * half
    sin = pointer(context.sin.ctypes.data, FLOAT) + row * half
    for at in range(half):
        first, second = head[at], head[half + at]
        head[at] = first * cos[at] - second * sin[at]
        head[half + at] = second * cos[at] + first * sin[at]


@kernel
def rotate_and_store(op: Instruction, context: Context, row: int) -> None:
    slots, stored = context.batch.slots, context.stored
    size, group, kv_heads = op.head_size, op.group, op.kv_heads
    source = pointer(op.source, FLOAT) + row * op.source_stride
    page, token = divmod(slots[row], PAGE_SIZE)
    # Values are read in pairs of tokens, and a stale partner could be NaN, which no zero cancels.
    lone = token % 2 == 0 and (row + 1 == len(slots) or slots[row + 1] != slots[row] + 1)
    for head in range(kv_heads):
        first = source + head * group * size
        for member in range(group):
            _rotate(op, context, row, first + member * size, 0)
        queries = pointer(op.target, context.operand) + (head * len(slots) + row) * group * size
        for at in range(group * size):
            store_one(queries + at, first[at])
        key = source + (kv_heads * group + head) * size
        value = key + kv_heads * size
        _rotate(op, context, row, key, 1)
        cache = head_cache(op, context, page, head)
        keys, values = cache + token // PANEL * PANEL * size, cache + PAGE_SIZE * size
        for at in range(size):
            store_one(keys + panel_offset(at, token % PANEL, stored), key[at])
            panel = values + at // PANEL * PANEL * PAGE_SIZE
            store_one(panel + panel_offset(token, at % PANEL, stored), value[at])
            if lone:
                store_one(panel + panel_offset(token + 1, at % PANEL, stored), 0.0)
