"""The same kernels, compiled for other CPUs. Each needs a process of its own."""

import os
import platform
import subprocess
import sys

import pytest
from llvmlite import binding

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 targets")

CHECK = """
import torch
from runtime.cpu.operations import CpuOperations
from runtime.geometry import Convolution, Geometry, Heads, Recurrence, Rope, Routing
from runtime.operations import Precision
from runtime.selfcheck import disagreement
rope = Rope(tuple(0.5**n for n in range(12)))
attention = Heads(6, 2, 24, 24, 0.2, rope, window=9), Heads(2, 2, 24, 24, 0.2, softcap=3.0, sinks=True)
attention += (Heads(6, 1, 24, 70, 0.1, rope, latent=True),)
geometry = Geometry(attention, (Convolution(1, 4),), (Recurrence(2, 1, 20, 40, True),), Routing(8, 2))
make = lambda own: CpuOperations(own, Precision(torch.bfloat16), 384, 2)
assert (fault := disagreement(make, geometry, torch.device("cpu"))) is None, fault
from tests.test_packed import CHECKED_ON_EVERY_CPU, check_cpu_kernels
for name in CHECKED_ON_EVERY_CPU:
    check_cpu_kernels(name)
from tests.test_cpu_attention import test_the_product_of_codes_is_exact
test_the_product_of_codes_is_exact()
"""
# AVX-512 BF16's tiles and bfloat16 operands, with its one special instruction spelled out.
WIDE = """
from runtime.cpu import target
target.LANES, target.TILE_ROWS, target.PANEL, target.TASK_COLUMNS = 16, 12, 32, 64
target.PAIRED_OPERANDS, target.NATIVE_PAIRS, target.BYTE_PRODUCTS = True, False, ""
"""
ASSEMBLY = """
from numba import njit
from runtime.cpu.machine import BFLOAT, FLOAT, pointer
from runtime.cpu.target import PAIRED_OPERANDS
from runtime.cpu.tiles import Grid, multiply, quarters
operand = BFLOAT if PAIRED_OPERANDS else FLOAT
@njit
def product(at, n):
    out = Grid(pointer(at, FLOAT), n)
    multiply(Grid(pointer(at, operand), n), n, Grid(pointer(at, BFLOAT), n), n, n, out, True, quarters(pointer(at, BFLOAT), n))
product.compile("(int64, int64)")
print(*product.inspect_asm().values())
from runtime.cpu.packed_product import Product, compiled, emit_product
from runtime.weights.rounding import INT4
print(compiled(INT4, emit_product, Product)._library.get_asm_str())
"""
ARM = """
from llvmlite import binding, ir
from runtime.cpu import target
target.LANES, target.TASK_COLUMNS, target.PAIRED_OPERANDS = 8, 32, False
target.BYTE_PRODUCTS, target.HAS_HALF_CONVERSION = "sdot", True
from runtime.cpu.packed_product import Product, emit_product
from tests.packed import LAYOUTS
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
triple, module, word = "aarch64-linux-gnu", ir.Module(), ir.IntType(64)
assert target.has_sdot(triple, "neoverse-n1", "") and not target.has_sdot(triple, "cortex-a72", "")
for name in ("Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "FP8"):
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [word] * len(Product._fields)), name)
    builder = ir.IRBuilder(function.append_basic_block())
    emit_product(builder, LAYOUTS[name], Product(*function.args))
    builder.ret_void()
machine = binding.Target.from_triple(triple).create_target_machine("neoverse-n1")
print(machine.emit_assembly(binding.parse_assembly(str(module))))
"""


def run(script, cache, cpu=None, features=None):
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features} if cpu else {}
    environment = os.environ | target | {"NUMBA_CACHE_DIR": str(cache)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


AVX2 = "+avx,+avx2,+fma"


@pytest.mark.parametrize(("cpu", "features"), [("x86-64", "+sse2"), ("haswell", AVX2)])
def test_kernels_are_right_on_older_cpus(cpu, features, tmp_path):
    if "avx2" in features and not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    run(CHECK, tmp_path, cpu, features)


def test_kernels_are_right_in_the_shape_that_avx512_bf16_takes(tmp_path):
    run(WIDE + CHECK, tmp_path)


@pytest.mark.parametrize(
    ("cpu", "features", "instructions"),
    [
        ("x86-64", "+sse2", ["mulps"]),
        ("haswell", AVX2, ["vfmadd231ps", "vpmaddubsw", "%ymm"]),
        ("alderlake", f"{AVX2},+avxvnni", ["vfmadd231ps", "vpdpbusd", "%ymm"]),
        ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw", ["vfmadd231ps", "vpmaddubsw", "%zmm"]),
        (
            "znver4",
            f"{AVX2},+avx512f,+avx512bw,+avx512bf16,+avx512vnni",
            ["vdpbf16ps", "vpdpbusd", "%zmm"],
        ),
    ],
)
def test_products_are_vectorised(cpu, features, instructions, tmp_path):
    assembly = run(ASSEMBLY, tmp_path, cpu, features)
    assert all(instruction in assembly for instruction in instructions)
    assert "mulss" not in assembly
    assert "fmadd231ss" not in assembly


def test_packed_products_compile_to_arms_dot_product(tmp_path):
    assembly = run(ARM, tmp_path)
    assert all(instruction in assembly for instruction in ("sdot", "tbl", "fmla"))
