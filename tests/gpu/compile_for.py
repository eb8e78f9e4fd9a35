"""Compiles, for a GPU that need not be here, each kernel that real shapes launch.

Prints each one's name and shared memory.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from logits import kernel
from logits.settings import Sampling
from runtime.architecture import Architecture
from runtime.batch import Span
from runtime.checkpoint import RandomWeights
from runtime.cuda.operations import CudaOperations
from runtime.decoder import FusedNetwork
from runtime.operations import Geometry, Heads, Precision


def main():
    target, cpu, launch = (
        GPUTarget("cuda", int(sys.argv[1]), 32),
        torch.device("cpu"),
        JITFunction.run,
    )
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, **driver))

    def compile_only(function, *given, warmup, **named):
        compiled = launch(function, *given, warmup=True, **named)
        assert compiled.asm["cubin"]
        print(function.__name__, compiled.metadata.shared)

    JITFunction.run = compile_only
    for heads, rotated, int8 in (
        (Heads(32, 8, 128, 128**-0.5), True, False),
        (Heads(8, 4, 256, 0.06, 4096, 50.0, torch.zeros(8)), False, True),
    ):
        geometry = Geometry((heads,), torch.ones(heads.size // 2 * rotated), norm_epsilon=1e-6)
        network = FusedNetwork(
            Architecture(geometry, 256, 512, 512, head_norms=rotated), RandomWeights(cpu)
        )
        network.load(ops := CudaOperations(geometry, Precision(torch.bfloat16, int8), cpu))
        ops.allocate_cache(10)
        if target.arch == 90:
            ops._tuning.shared_memory = 227 << 10
        for rows in (1, 70, 300):
            network.runner()([Span([0] * rows, 0, range(10), 1)])
            experts, choices = ops.experts(torch.zeros(4, 64, 512), None), torch.zeros(rows).long()
            ops.routed(torch.zeros(rows, 512).bfloat16(), experts, ops.route(choices, 4), 1)
    kernel.sample(torch.zeros(1, 150_000), [Sampling(1)], [0.5])


if __name__ == "__main__":
    main()
