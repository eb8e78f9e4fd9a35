"""Takes codes out of the words that they are packed in."""

import torch
from torch import Tensor, uint8
from torch.nn.functional import pad

AWQ_NIBBLES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # where each of a word's eight columns is


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as bytes. A row is a stream of bits, lowest first."""
    data = words.contiguous().flatten().view(uint8).view(len(words), -1)
    if bits == 8:
        return data[:, :count]
    if bits == 4:  # Widening each byte to two is several times faster than the strided loop below.
        pairs = data.to(torch.int16)
        pairs |= pairs << 4
        return pairs.bitwise_and_(0x0F0F).view(uint8)[:, :count]
    runs = pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))  # of eight codes
    codes = []
    for start in range(0, 8 * bits, bits):
        byte, shift = divmod(start, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code)
    return torch.stack(codes, dim=2).bitwise_and_(2**bits - 1).flatten(1)[:, :count]


def compact(tensor: Tensor) -> Tensor:
    """`contiguous` leaves any stride on an axis of size 1, which then cannot be viewed as bytes."""
    return tensor.clone(memory_format=torch.contiguous_format)


def take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    """These columns, as rows. Gathering before transposing reads the matrix in its own order."""
    return compact(matrix.index_select(1, columns).T)


def unpack_awq_columns(words: Tensor, columns: Tensor) -> Tensor:
    """These columns of a matrix whose words hold eight columns each, as rows of bytes."""
    needed, own_word = (columns // 8).unique(return_inverse=True)
    by_byte = take_columns(words, needed).view(uint8).view(len(needed), -1, 4).mT.contiguous()
    nibbles = AWQ_NIBBLES[columns % 8]
    pairs = by_byte.flatten(0, 1).index_select(0, own_word * 4 + nibbles // 2)
    pairs >>= (nibbles % 2 * 4).to(uint8)[:, None]
    return pairs.bitwise_and_(15)
