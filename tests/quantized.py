"""Random matrices in each quantised safetensors format.

A format is a quantization_config and a function. That takes a shape, and returns the tensors to
store, by the last part of their names, with the weights that another library finds in them.
"""

import math
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import QuantizationScheme
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

E4M3 = torch.float8_e4m3fn


def random_scales(shape, size, dtype=torch.float32):
    return ((0.5 + torch.rand(shape)) * size).to(dtype)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def pack(codes, bits, axis):
    """GPTQ's words are compressed-tensors', which takes signed codes."""
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits, packed_dim=axis)


def awq(outputs, inputs, group=32):
    words = random_bytes(inputs, outputs // 2).view(torch.int32)
    zero_words = random_bytes(inputs // group, outputs // 2).view(torch.int32)
    scales = random_scales((inputs // group, outputs), 0.02, torch.float16)
    nibbles = AutoAWQConverter.unpack_awq(words, zero_words, 4)
    codes, zeros = (each & 15 for each in AutoAWQConverter.reverse_awq_order(*nibbles, 4))
    groups = torch.arange(inputs) // group
    weights = (codes - zeros[groups]) * scales[groups].float()
    return {"qweight": words, "qzeros": zero_words, "scales": scales}, weights.T


def gptq(outputs, inputs, bits=4, group=32, version=1, sym=False, order=None):
    groups = torch.arange(inputs) // (group if group > 0 else inputs)
    shape = int(groups[-1]) + 1, outputs
    if order:
        groups = groups[torch.randperm(inputs)]
    if order == "uneven":
        groups[groups.argmax()] = 0
    codes = torch.randint(2**bits, (inputs, outputs))
    zeros = torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(2**bits, shape)
    scales = random_scales(shape, 0.3 / 2**bits, torch.float16)
    zero_words = pack(zeros, bits, 1)
    if version == 1 and bits == 3:  # as GPTQModel writes them
        zero_words = pack((zeros - 1) % 8, bits, 1)
    elif version == 1:
        zero_words -= pack(torch.ones(shape), bits, 1)
    stored = {"qweight": pack(codes, bits, 0), "qzeros": zero_words, "scales": scales}
    weights = (codes - zeros[groups]) * scales[groups].float()
    return stored | {"g_idx": groups.int()}, weights.T


def gptq_format(bits=4, group=32, version=1, sym=False, order=None):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    settings |= {
        "desc_act": bool(order),
        "checkpoint_format": "gptq_v2" if version == 2 else "gptq",
    }
    return settings, partial(gptq, bits=bits, group=group, version=version, sym=sym, order=order)


def compressed(outputs, inputs, packing, scheme):
    args = scheme.weights
    rows, group = args.block_structure or (1, args.group_size or inputs)
    shape = math.ceil(outputs / rows), math.ceil(inputs / group)
    if args.strategy == "tensor":
        shape = (1,)
    own = {"weight": torch.randn(outputs, inputs) / 10}
    own["weight_scale"] = random_scales(shape, 0.3 / 2 ** (args.num_bits - 1))
    if not args.symmetric:
        own["weight_zero_point"] = torch.randint(-2, 2, shape, dtype=torch.int8)
    if packing.startswith("nvfp4"):  # A power of two has an exact reciprocal.
        own["weight_global_scale"] = torch.tensor([256.0])
        own["weight_scale"] *= 256
    compressor = BaseCompressor.get_value_from_registry(packing)
    stored = compressor.compress(own, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"]


def compressed_format(packing, bits, kind, strategy, **weights):
    weights |= {"num_bits": bits, "type": kind, "strategy": strategy}
    group = {"targets": ["Linear"], "weights": weights}
    settings = {"quant_method": "compressed-tensors", "format": packing, "ignore": ["lm_head"]}
    make = partial(compressed, packing=packing, scheme=QuantizationScheme(**group))
    return settings | {"config_groups": {"group_0": group}}, make


def fp8(*shape, block=None, name="weight_scale_inv", exponents=None):
    """Without a block there is one scale for each matrix."""
    *stack, outputs, inputs = shape
    rows, group = block or (outputs, inputs)
    grid = *stack, outputs // rows, inputs // group
    codes, scales = (torch.randn(shape) * 4).to(E4M3), random_scales(grid, 0.02)
    if exponents:
        scales = torch.randint(120, 123, grid, dtype=torch.uint8).view(exponents)
    weights = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, name: scales if block else scales.squeeze()}, weights


def fp8_format(block, **options):
    return {"quant_method": "fp8", "weight_block_size": block}, partial(fp8, block=block, **options)


def modelopt_fp8(outputs, inputs):
    stored, weights = fp8(outputs, inputs, name="weight_scale")
    return stored | {"input_scale": torch.tensor(3.0)}, weights


def modelopt_nvfp4(outputs, inputs):
    codes, factor = random_bytes(outputs, inputs // 2), random_scales((), 0.003)
    scales = random_scales((outputs, inputs // 16), 10, E4M3)
    values = unpack_fp4_from_uint8(codes, outputs, inputs, torch.float32)
    weights = values * (scales.float() * factor).repeat_interleave(16, dim=1)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}, weights


def auto_round(packing, sym=False):
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": sym}
    return settings | {"packing_format": packing}


integers = partial(compressed_format, "pack-quantized", kind="int")
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    **{f"gptq {bits} bits": gptq_format(bits) for bits in (2, 3, 4, 8)},
    "gptq symmetric": gptq_format(sym=True),
    "gptq v2": gptq_format(version=2),
    "gptq channel": gptq_format(group=-1),
    "gptq partial group": gptq_format(group=128),
    "gptq act-order": gptq_format(order="shuffled"),
    "auto-round gptq": (auto_round("auto_round:auto_gptq", sym=True), partial(gptq, sym=True)),
    "auto-round v2": (auto_round("auto_round"), partial(gptq, version=2)),
    "auto-round awq": (auto_round("auto_round:auto_awq"), awq),
    "w4a16": integers(4, strategy="group", group_size=32),
    **{
        f"w{bits}a16 zeros": integers(bits, strategy="group", group_size=16, symmetric=False)
        for bits in range(2, 9)
    },
    "w4a16 channel": integers(4, strategy="channel", symmetric=False),
    "w8a8": compressed_format("int-quantized", 8, "int", "channel"),
    "w8a8 zeros": compressed_format("int-quantized", 8, "int", "channel", symmetric=False),
    "float-quantized tensor": compressed_format("float-quantized", 8, "float", "tensor"),
    "float-quantized channel": compressed_format("float-quantized", 8, "float", "channel"),
    "float-quantized partial blocks": compressed_format(
        "float-quantized", 8, "float", "block", block_structure=[128, 128]
    ),
    "nvfp4": compressed_format("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
    "mxfp4": compressed_format("mxfp4-pack-quantized", 4, "float", "group", group_size=32),
    "mxfp8": compressed_format("mxfp8-quantized", 8, "float", "group", group_size=32),
    "fp8 tensor": fp8_format(None),
    "fp8 block": fp8_format([16, 32]),
    "fp8 e8m0": fp8_format([16, 96], exponents=torch.float8_e8m0fnu),
    "modelopt fp8": ({"quant_algo": "FP8", "ignore": ["lm_head"]}, modelopt_fp8),
    "modelopt nvfp4": ({"quant_algo": "NVFP4", "ignore": ["lm_head"]}, modelopt_nvfp4),
}
