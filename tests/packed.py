"""Random quantised weights."""

import gguf
import numpy as np
import torch

from runtime.weights.gguf.blocks import QUANTIZED
from runtime.weights.lazy import Lazy, Run, in_memory
from runtime.weights.packed import E2M1, Layout, Packed
from runtime.weights.rounding import INT4

LAYOUTS = {kind.name: layout for kind, (layout, _) in QUANTIZED.items()} | {
    "int4": INT4,
    "GPTQ, 3 bits": Layout(3, 128, torch.float16, has_zeros=True),
    "GPTQ, 8 bits": Layout(8, 96, torch.float32, has_zeros=True),
    "7 bits": Layout(7, 64, torch.bfloat16, zero=64),
    "FP8": Layout(8, 128, torch.float32, is_fp8=True),
    "ModelOpt": Layout(4, 16, torch.float8_e4m3fn, table=E2M1, block=64, factor_type=torch.float32),
}


def random_weight(layout, rows, inputs, seed=0):
    """It has every code. Its weights are a few hundredths in size."""
    generator = torch.Generator().manual_seed(seed)
    if not layout:
        return in_memory(torch.randn(rows, inputs, generator=generator) / 32)
    top = len(layout.table) or 2**layout.bits
    codes = torch.randint(top, (rows, inputs), generator=generator, dtype=torch.uint8)
    largest = 448 if layout.is_fp8 else max(map(abs, layout.table or [top]))
    if layout.is_fp8:
        codes[codes % 128 == 127] = 0  # That is NaN.
    fields = {}
    for name, (dtype, each) in layout.fields.items():
        noise = torch.rand(rows, -(-inputs // each), generator=generator)
        if name == "zeros":
            fields[name] = (noise * top).to(dtype)
        elif dtype == torch.int8:
            fields[name] = (noise * 64 - 32).to(dtype)
        else:
            size = 1 if layout.block and name == "scales" else 1 / 16 / largest
            size /= 16 if layout.scale_type == torch.int8 else 1
            fields[name] = ((noise + 0.1) * size).to(dtype)
    packed = Packed(layout, codes, fields)
    return Lazy((rows, inputs), packed.__getitem__, lambda: [Run(layout, rows)])


def random_blocks(kind, rows, inputs):
    """Any bytes are a valid block, unless they make its scale infinite or NaN."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * inputs // weights
    blocks = np.random.default_rng(0).integers(0, 256, (2 * count + 50, size), np.uint8)
    if kind.name == "NVFP4":
        blocks[:, :4] &= 127  # Its scales have no sign bit.
    with np.errstate(all="ignore"):
        finite = (np.abs(gguf.dequantize(blocks, kind)) < 1e30).all(axis=1)
    return torch.from_numpy(blocks[finite][:count]).view(rows, -1)
