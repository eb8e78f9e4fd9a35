"""The shape of the kernels on the CPU that Numba compiles for."""

from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_WIDE = "+avx512f" in _FEATURES

# A vector is LANES floats. LLVM splits it where registers are narrower, as on NEON and SSE.
LANES = 16 if _WIDE else 8
# A tile is TILE_ROWS by two vectors of sums, which with its operands fills the register file.
TILE_ROWS = 12 if _WIDE else 6
PANEL = 2 * LANES
# One instruction multiplies and adds pairs of bfloat16, at twice the rate of float32.
NATIVE_PAIRS = _WIDE and "+avx512bf16" in _FEATURES
# Whether the left side of a product with bfloat16 weights is rounded to bfloat16 as well.
PAIRED_OPERANDS = NATIVE_PAIRS
# The instruction that does the same for int16, if there is one that LLVM needs telling about.
INTEGER_PAIRS = ""
if "+avx512bw" in _FEATURES:
    INTEGER_PAIRS = "llvm.x86.avx512.pmaddw.d.512"
elif "+avx2" in _FEATURES and not _WIDE:
    INTEGER_PAIRS = "llvm.x86.avx2.pmadd.wd"
