"""The shape of the kernels on the CPU that Numba compiles for."""

from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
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
HAS_HALF_CONVERSION = "+f16c" in _FEATURES or "+neon" in _FEATURES
# The best instructions for products of bytes, at the full width of a vector, if there are any.
BYTE_PRODUCTS = ""
if ("+avx512vnni" if _WIDE else "+avxvnni") in _FEATURES:
    BYTE_PRODUCTS = "vnni"
elif ("+avx512bw" if _WIDE else "+avx2") in _FEATURES:
    BYTE_PRODUCTS = "maddubs"
elif "+dotprod" in _FEATURES:
    BYTE_PRODUCTS = "sdot"
