"""The shape of the kernels on the CPU that Numba compiles for."""

from llvmlite import binding
from numba.core.registry import cpu_target

_DOT_PRODUCT = """
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


def has_sdot(triple: str, cpu: str, features: str) -> bool:
    """On Arm, a CPU's name implies features that are not listed, so LLVM itself is asked."""
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PRODUCT))


_TRIPLE, _CPU, _LISTED = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _LISTED.split(",")
_IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))
_WIDE = "+avx512f" in _FEATURES

# A vector is LANES floats. LLVM splits it where registers are narrower, as on NEON and SSE.
LANES = 16 if _WIDE else 8
# A tile is TILE_ROWS by two vectors of sums, which with its operands fills the register file.
TILE_ROWS = 12 if _WIDE else 6
PANEL = 2 * LANES
TASK_PANELS = 2
TASK_COLUMNS = TASK_PANELS * PANEL  # of a linear layer
# One instruction multiplies and adds pairs of bfloat16, at twice the rate of float32.
NATIVE_PAIRS = _WIDE and "+avx512bf16" in _FEATURES
# Whether the left side of a product with bfloat16 weights is rounded to bfloat16 as well.
PAIRED_OPERANDS = NATIVE_PAIRS
HAS_HALF_CONVERSION = "+f16c" in _FEATURES or _IS_ARM
# The best instructions for products of bytes, at the full width of a vector, if there are any.
BYTE_PRODUCTS = ""
if ("+avx512vnni" if _WIDE else "+avxvnni") in _FEATURES:
    BYTE_PRODUCTS = "vnni"
elif ("+avx512bw" if _WIDE else "+avx2") in _FEATURES:
    BYTE_PRODUCTS = "maddubs"
elif _IS_ARM and has_sdot(_TRIPLE, _CPU, _LISTED):
    BYTE_PRODUCTS = "sdot"
