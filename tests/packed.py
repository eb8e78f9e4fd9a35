"""Random quantised weights."""

import gguf
import numpy as np
import torch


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
