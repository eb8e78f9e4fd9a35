"""Compiles, for a GPU that need not be here, each kernel that real shapes launch.

Prints each one's name and shared memory. Its arguments are a compute capability, and that GPU's
shared memory in KiB.
"""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from logits import kernel
from logits.settings import Sampling
from runtime.batch import Span, flatten
from runtime.cuda.blocks import Tuning
from runtime.cuda.operations import CudaOperations
from runtime.geometry import GELU, SILU, Convolution, Geometry, Heads, Recurrence, Rope, Routing
from runtime.operations import HeadNorms, Precision
from tests.packed import LAYOUTS, random_weight

CPU = torch.device("cpu")
EVERY_KERNEL = os.environ.get("EVERY_KERNEL")
ROPE = Rope((1.0,) * 32)
ATTENTION = {
    "llama": Heads(32, 8, 128, 128, 0.1, ROPE),
    "qwen3.5, with every option": Heads(16, 2, 256, 256, 0.1, ROPE, 4096, 50.0, sinks=True),
    "gemma 4": Heads(32, 4, 512, 512, 1.0, ROPE),
    "deepseek": Heads(128, 1, 64, 512, 0.1, ROPE, latent=True),
}
DELTA_NET = Recurrence(32, 16, 128, 128, delta_rule=True)
MAMBA = Recurrence(64, 8, 128, 64, delta_rule=False)
CONVOLUTION = Convolution(8192, 4, SILU, 64)
ROUTING = Routing(256, 8, sigmoid=True, groups=8, chosen_groups=4)


def operations(geometry, dtype, int8_cache=False):
    ops = CudaOperations(geometry, Precision(dtype, int8_cache=int8_cache), CPU)
    ops._tuning = Tuning(geometry, dtype, CPU, int(sys.argv[2]) << 10)
    ops.allocate_cache(10, 1)
    return ops


def begin(ops, rows):
    ops.begin(flatten([ops.layout.sliding.spread(Span([0] * rows, 0, range(10), 1))]))
    return lambda width: torch.zeros(rows, width, dtype=ops.dtype)


def attention(heads, dtype, int8_cache=False, batches=(1, 70, 300)):
    geometry = Geometry((replace(heads), replace(heads), heads))  # A window then has its own page.
    ops = operations(geometry, dtype, int8_cache)
    for rows in batches:
        zeros = begin(ops, rows)
        queries = ops.rotate_and_store(
            heads,
            zeros(heads.queries * heads.size),
            zeros(heads.kv * heads.size),
            zeros(heads.kv * heads.value_size),
            norms=None if heads.latent else HeadNorms(torch.zeros(3, heads.size), 1e-6),
        )
        sinks = torch.zeros(heads.queries) if heads.sinks else None
        latent_queries = zeros(heads.queries * heads.value_size) if heads.latent else None
        ops.attend(heads, queries, sinks, latent_queries)


def products(dtype, layout):
    ops = operations(Geometry((ATTENTION["llama"],)), dtype)
    dense = ops.matrix(random_weight(layout, 512, 512), gate=SILU)
    experts = ops.matrix(random_weight(layout, 4 * 64, 512), experts=4, gate=GELU)
    by_head = ops.matrix(random_weight(layout, 4 * 128, 128), experts=4)
    router = ops.matrix(random_weight(None, 256, 512))
    for rows in (1, 48, 70, 300):
        x = begin(ops, rows)(512)
        ops.linear(ops.norm(x, torch.zeros(512), 1e-6), dense)
        _, weights = ops.choose(x, router, ROUTING, torch.zeros(2, 256))
        routes = ops.group(torch.zeros(rows, 1, dtype=torch.int32), 4)
        ops.combine(ops.linear(x, experts, routes=routes), weights, routes)
        if rows == 1 or EVERY_KERNEL:
            ops.linear_by_head(x, by_head)


def recurrences(dtype):
    geometry = Geometry((replace(ATTENTION["llama"]),), (CONVOLUTION,), (DELTA_NET, MAMBA))
    ops = operations(geometry, dtype)
    zeros = begin(ops, 70)
    ops.convolve(zeros(8192 + 64), CONVOLUTION, torch.zeros(5, 8192))
    for recurrence in geometry.recurrences:
        ops.recur(zeros(sum(recurrence.widths)), recurrence, torch.zeros(3, recurrence.heads))


def main():
    target, launch = GPUTarget("cuda", int(sys.argv[1]), 32), JITFunction.run
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, **driver))

    def compile_only(function, *given, warmup, **named):
        compiled = launch(function, *given, warmup=True, **named)
        assert compiled.asm["cubin"]
        print(function.__name__, compiled.metadata.shared, flush=True)

    JITFunction.run = compile_only
    dtype = torch.bfloat16 if target.arch >= 80 else torch.float16
    for heads in ATTENTION.values():
        attention(heads, dtype)
    if EVERY_KERNEL:
        for heads in ATTENTION.values():
            attention(heads, dtype, int8_cache=True)
    else:
        attention(ATTENTION["llama"], dtype, int8_cache=True, batches=[1])
    for name in LAYOUTS if EVERY_KERNEL else ["Q4_K"]:
        products(dtype, LAYOUTS[name])
    products(dtype, None)
    recurrences(dtype)
    kernel.sample(torch.zeros(1, 150_000), [Sampling(1)], [0.5])


if __name__ == "__main__":
    main()
