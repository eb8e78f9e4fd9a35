"""Reads the blocks of each GGUF type into a `Packed`. The formats are in ggml's ggml-common.h."""

from collections.abc import Callable
from functools import partial

import gguf
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor, bfloat16, float16, float32, int8, uint8

from runtime.weights.packed import E2M1, Layout, Packed
from runtime.weights.planes import spread

Fields = dict[str, Tensor]  # for each block, its "codes" and what its layout has beside them
Reader = Callable[[Tensor], Fields]  # takes uint8 [blocks, bytes]

FLOATS = {Type.F32: float32, Type.F16: float16, Type.BF16: bfloat16}


def layout_of(kind: Type) -> Layout | None:
    return None if kind in FLOATS else QUANTIZED[kind][0]


def read_rows(kind: Type, data: Tensor) -> Tensor | Packed:
    """`data` is uint8 [rows, bytes], as it lies in the file."""
    if kind in FLOATS:
        return data.view(FLOATS[kind])
    layout, read = QUANTIZED[kind]
    found = read(data.view(-1, GGML_QUANT_SIZES[kind][1]))
    fields = {
        name: found[name].contiguous().view(field.dtype).view(len(data), -1)
        for name, field in layout.fields.items()
    }
    return Packed(layout, found["codes"].reshape(len(data), -1), fields)


def _simple(blocks: Tensor, minimum: bool = False, fifth_bit: bool = False) -> Fields:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL."""
    scale, offset, high, low = blocks.split([2, 2 * minimum, 4 * fifth_bit, 16], dim=1)
    fields = {"scales": scale, "codes": spread(low, 4, 16)}
    if minimum:  # It is added, and ours is subtracted.
        fields["minimums"] = -offset.contiguous().view(float16)
    if fifth_bit:
        fields["codes"].add_(spread(high, 1, 1), alpha=16)
    return fields


def _q8_0(blocks: Tensor) -> Fields:
    return {"scales": blocks[:, :2], "codes": blocks[:, 2:] ^ 128}


def _q2_k(blocks: Tensor) -> Fields:
    pairs, codes, factor, minimum_factor = blocks.split([16, 64, 2, 2], dim=1)
    return {
        "codes": spread(codes, 2, 32),
        "scales": pairs & 15,
        "minimums": pairs >> 4,
        "factors": factor,
        "minimum_factors": minimum_factor,
    }


def _q3_k(blocks: Tensor) -> Fields:
    high, low, low_scales, high_scales, factor = blocks.split([32, 64, 8, 4, 2], dim=1)
    scales = spread(low_scales, 4, 8).add_(spread(high_scales, 2, 4), alpha=16)
    codes = spread(low, 2, 32).add_(spread(high, 1, 32), alpha=4)
    return {"codes": codes, "scales": scales - 32, "factors": factor}


def _q4_k(blocks: Tensor, fifth_bit: bool = False) -> Fields:
    factor, minimum_factor, *sixes, high, low = blocks.split(
        [2, 2, 4, 4, 4, 32 * fifth_bit, 128], dim=1
    )
    # The first four scales and minimums have a byte each. The other four share the last bytes, and
    # borrow the top two bits of those before.
    scales, minimums, shared = (part.contiguous() for part in sixes)
    codes = spread(low, 4, 32)
    return {
        "codes": codes.add_(spread(high, 1, 32), alpha=16) if fifth_bit else codes,
        "scales": torch.cat([scales & 63, (shared & 15) + (scales >> 6) * 16], dim=1),
        "minimums": torch.cat([minimums & 63, (shared >> 4) + (minimums >> 6) * 16], dim=1),
        "factors": factor,
        "minimum_factors": minimum_factor,
    }


def _q6_k(blocks: Tensor) -> Fields:
    low, high, scales, factor = blocks.split([128, 64, 16, 2], dim=1)
    codes = spread(low, 4, 64).add_(spread(high, 2, 32), alpha=16)
    return {"codes": codes, "scales": scales, "factors": factor}


def _iq4_xs(blocks: Tensor) -> Fields:
    factor, high, low, codes = blocks.split([2, 2, 4, 128], dim=1)
    scales = spread(low, 4, 1).add_(spread(high, 2, 1), alpha=16)
    return {"codes": spread(codes, 4, 16), "scales": scales - 32, "factors": factor}


def _mxfp4(blocks: Tensor) -> Fields:
    return {"scales": blocks[:, :1], "codes": spread(blocks[:, 1:], 4, 16)}


def _nvfp4(blocks: Tensor) -> Fields:
    scales = blocks[:, :4] % 127  # They have no sign bit, and 127 is zero where E4M3 has NaN.
    return {"scales": scales, "codes": spread(blocks[:, 4:], 4, 8)}


def _ternary(kind: Type, blocks: Tensor) -> Fields:
    one = torch.ones(len(blocks), 1, dtype=float16).view(uint8)
    values = _decoded(kind, torch.cat([blocks[:, :-2], one], dim=1))
    return {"scales": blocks[:, -2:], "codes": (values + 1).to(uint8)}


def _decoded(kind: Type, blocks: Tensor) -> Tensor:
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))


def _lattice(
    kind: Type, sizes: tuple[float, ...], group: int, steps: Callable[[Tensor], Tensor]
) -> tuple[Layout, Reader]:
    """The IQ types below four bits name points of a lattice, whose coordinates have only a few
    `sizes`. The library decodes them, and dividing by the scale then gives a code for each.
    """
    table = tuple(sorted(float(sign * size) for size in sizes for sign in (-1, 1)))
    middles = (torch.tensor(table[1:]) + torch.tensor(table[:-1])) / 2

    def read(blocks: Tensor) -> Fields:
        scales = 2 * steps(blocks) + 1
        factors = _iq1_m_factors(blocks) if kind == Type.IQ1_M else blocks[:, :2].contiguous()
        values = _decoded(kind, blocks).unflatten(1, (-1, group))
        values /= (scales * factors.view(float16).float())[..., None]
        codes = torch.bucketize(values.nan_to_num_(), middles, out_int32=True)
        return {"codes": codes.to(uint8), "scales": scales, "factors": factors}

    return Layout((len(table) - 1).bit_length(), group, int8, table=table, block=256), read


def _last_words(blocks: Tensor) -> Tensor:
    return blocks[:, -8:].contiguous().view(torch.int16)


def _iq1_m_steps(blocks: Tensor) -> Tensor:
    steps = _last_words(blocks)[..., None] >> torch.tensor([0, 3, 6, 9]) & 7
    return steps.flatten(1).to(uint8)


def _iq1_m_factors(blocks: Tensor) -> Tensor:
    """Each of the last four words lends it its top four bits."""
    nibbles = blocks[:, -7::2] >> 4
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).contiguous()


_IQ4 = tuple(map(float, gguf.quants.IQ4_NL.kvalues))
_IQ3_XXS = tuple(size / 4 for size in gguf.quants.IQ3_XXS.grid_map)
_IQ2 = tuple(size / 8 for size in gguf.quants.IQ2_XXS.grid_map)
_IQ1 = (1 / 8, 7 / 8, 9 / 8)

QUANTIZED: dict[Type, tuple[Layout, Reader]] = {
    Type.Q4_0: (Layout(4, 32, float16, zero=8), _simple),
    Type.Q4_1: (Layout(4, 32, float16, has_minimums=True), partial(_simple, minimum=True)),
    Type.Q5_0: (Layout(5, 32, float16, zero=16), partial(_simple, fifth_bit=True)),
    Type.Q5_1: (
        Layout(5, 32, float16, has_minimums=True),
        partial(_simple, minimum=True, fifth_bit=True),
    ),
    Type.Q8_0: (Layout(8, 32, float16, zero=128), _q8_0),
    Type.Q2_K: (Layout(2, 16, int8, has_minimums=True, block=256), _q2_k),
    Type.Q3_K: (Layout(3, 16, int8, zero=4, block=256), _q3_k),
    Type.Q4_K: (Layout(4, 32, int8, has_minimums=True, block=256), _q4_k),
    Type.Q5_K: (Layout(5, 32, int8, has_minimums=True, block=256), partial(_q4_k, fifth_bit=True)),
    Type.Q6_K: (Layout(6, 16, int8, zero=32, block=256), _q6_k),
    Type.IQ4_NL: (Layout(4, 32, float16, table=_IQ4), _simple),
    Type.IQ4_XS: (Layout(4, 32, int8, table=_IQ4, block=256), _iq4_xs),
    Type.MXFP4: (Layout(4, 32, torch.float8_e8m0fnu, table=E2M1), _mxfp4),
    Type.NVFP4: (Layout(4, 16, torch.float8_e4m3fn, table=E2M1), _nvfp4),
    Type.TQ1_0: (Layout(2, 256, float16, zero=1), partial(_ternary, Type.TQ1_0)),
    Type.TQ2_0: (Layout(2, 256, float16, zero=1), partial(_ternary, Type.TQ2_0)),
    Type.IQ3_S: _lattice(
        Type.IQ3_S, gguf.quants.IQ3_S.grid_map, 32, lambda blocks: spread(blocks[:, -4:], 4, 1)
    ),
    Type.IQ3_XXS: _lattice(Type.IQ3_XXS, _IQ3_XXS, 32, lambda blocks: blocks[:, -29::4] >> 4),
    Type.IQ2_XXS: _lattice(Type.IQ2_XXS, _IQ2, 32, lambda blocks: blocks[:, 9::8] >> 4),
    Type.IQ2_XS: _lattice(Type.IQ2_XS, _IQ2, 16, lambda blocks: spread(blocks[:, -8:], 4, 1)),
    Type.IQ2_S: _lattice(Type.IQ2_S, _IQ2, 16, lambda blocks: spread(blocks[:, -8:], 4, 1)),
    Type.IQ1_S: _lattice(Type.IQ1_S, _IQ1, 32, lambda blocks: blocks[:, -15::2] >> 4 & 7),
    Type.IQ1_M: _lattice(Type.IQ1_M, _IQ1, 16, _iq1_m_steps),
}
