"""The CPU's attention over several segments of keys, and over an int8 cache."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from numba import njit

from runtime.batch import Span, flatten, pages_for
from runtime.cpu.kernels.attend import SEGMENT
from runtime.cpu.machine import BYTE, FLOAT, SHORT, pointer
from runtime.cpu.operations import CpuOperations
from runtime.cpu.target import PANEL, TILE_ROWS
from runtime.cpu.tiles import Grid, multiply, quarters
from runtime.geometry import Geometry, Heads, Rope
from runtime.operations import Precision
from runtime.reference import TorchOperations
from tests.families import relative_errors, with_window

CPU = torch.device("cpu")
LENGTH = 2 * SEGMENT + 70
ROPE = Rope((1.0, 0.3, 0.01))
HEADS = {
    "grouped": Heads(6, 2, 24, 12, 0.2, ROPE),
    "window and sinks": Heads(2, 1, 16, 16, 0.25, window=SEGMENT + 9, sinks=True),
    "softcap": Heads(1, 1, 64, 64, 0.125, ROPE, softcap=2.0),
    "latent": Heads(6, 1, 8, 42, 0.14, ROPE, latent=True),  # Three threads cut its group in two.
}


def widths(heads):
    own = [heads.queries * heads.size, heads.kv * heads.size, heads.kv * heads.value_size]
    return [*own, heads.queries * heads.value_size] if heads.latent else own


def inputs(heads, length=LENGTH):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(length, sum(widths(heads)), generator=generator).split(widths(heads), dim=1)


def attended(make, heads, qkv, chunks):
    """In chunks of these sizes in turn, in pages whose stale bytes are NaN as any kind of float.
    The result is that of a second layer, which borrows the first one's keys.
    """
    borrower = replace(heads, borrows=heads)
    ops, length = make(Geometry((replace(heads, window=None), heads, borrower))), len(qkv[0])
    sliding, pages = ops.layout.sliding, range(pages_for(length))[::-1]
    ops.allocate_cache(len(pages) * (1 + sliding.pages))
    ops.cache.view(torch.int8).fill_(-1)
    sinks = ops.vector(torch.tensor([-1.0, 5.0])) if heads.sinks else None

    def chain(queries, keys, values, latent_queries=None):
        ops.rotate_and_store(heads, queries, keys, values)
        return ops.attend(borrower, ops.rotate_and_store(borrower, queries), sinks, latent_queries)

    start, results = 0, []
    while start < length:
        end = min(start + chunks[len(results) % len(chunks)], length)
        ops.begin(flatten([with_window(sliding, Span([0] * (end - start), start, pages, 0))]))
        results.append(ops.at_once(chain, *(x[start:end] for x in qkv)))
        start = end
    return torch.cat(results)


def cpu(int8_cache, threads=1):
    precision = Precision(torch.bfloat16, int8_cache=int8_cache)
    return partial(CpuOperations, precision=precision, max_rows=384, threads=threads)


def reference(int8_cache):
    precision = Precision(torch.float32, int8_cache=int8_cache)
    return partial(TorchOperations, precision=precision, device=CPU)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("int8_cache", [False, True])
def test_long_contexts_are_right_and_keep_their_bits_however_they_are_cut(name, int8_cache):
    heads, qkv = HEADS[name], inputs(HEADS[name])
    ours = attended(cpu(int8_cache), heads, qkv, [384])
    assert relative_errors(ours, attended(reference(False), heads, qkv, [384])).max() < 0.03
    # With so few rows and so many threads, each segment is a task of its own.
    assert torch.equal(ours, attended(cpu(int8_cache, threads=3), heads, qkv, [1, 5, 30, 300]))


@pytest.mark.parametrize("make", [cpu, reference])
def test_a_large_channel_in_the_keys_leaves_the_others_their_precision(make):
    """Qwen2.5's biases give its keys such channels. Without the transform the error is 10%."""
    heads = Heads(2, 1, 64, 64, 0.125)
    queries, keys, values = inputs(heads, 100)
    keys[:, 7] += 50
    expected = attended(reference(False), heads, (queries, keys, values), [100])
    ours = attended(make(True), heads, (queries, keys, values), [100])
    assert relative_errors(ours, expected).median() < 0.03


@pytest.mark.parametrize("make", [cpu, reference])
def test_a_large_rotated_key_leaves_the_latent_its_precision(make):
    """Only the latent is normalised, so the two can be of any sizes."""
    heads = HEADS["latent"]
    queries, keys, *others = inputs(heads, 100)
    parts = queries / 100, keys * 100, *others
    expected = attended(reference(False), heads, parts, [100])
    assert relative_errors(attended(make(True), heads, parts, [100]), expected).max() < 0.03


@pytest.mark.parametrize("make", [cpu, reference])
@pytest.mark.parametrize("part", range(3), ids=["queries", "keys", "values"])
def test_rounding_to_int8_hides_no_nan_and_makes_none_of_zeros(make, part):
    heads = Heads(1, 1, 24, 24, 0.2)
    qkv = inputs(heads, 3)
    qkv[part][:2], qkv[part][2, 23] = 0, torch.nan
    ours = attended(make(True), heads, qkv, [1])
    assert ours[:2].isfinite().all()
    assert ours[2].isnan().any()


def test_the_product_of_codes_is_exact():
    """`test_cpu_targets` runs it too, since no other part of an int8 cache differs by CPU."""
    rows, depth = TILE_ROWS + 1, 10

    @njit
    def product(left, right, out):
        lefts, outs = Grid(pointer(left, SHORT), depth), Grid(pointer(out, FLOAT), PANEL)
        panel = Grid(pointer(right, BYTE), 0)
        multiply(lefts, rows, panel, 1, depth, outs, False, quarters(panel.start, 0))

    left = torch.randint(-(2**15) + 1, 2**15, (rows, depth), dtype=torch.int16)
    right = torch.randint(-127, 128, (depth, PANEL), dtype=torch.int8)
    panel, out = right.view(-1, 2, PANEL).mT.contiguous(), torch.empty(rows, PANEL)
    product(left.data_ptr(), panel.data_ptr(), out.data_ptr())
    assert torch.equal(out, (left.long() @ right.long()).float())
