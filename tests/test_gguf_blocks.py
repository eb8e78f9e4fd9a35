import gguf
import numpy as np
import pytest
import torch

from runtime.weights.gguf.blocks import FLOATS, QUANTIZED, read_rows
from tests.packed import random_blocks


def test_every_type_that_the_library_decodes_is_read():
    assert set(gguf.quants._type_traits) <= {*QUANTIZED, *FLOATS}


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_random_blocks_unpack_as_the_library_decodes_them(kind):
    data = random_blocks(kind, rows=200, inputs=512)
    expected = gguf.dequantize(data.numpy(), kind)
    assert len(np.unique(expected)) > 100
    assert torch.equal(read_rows(kind, data).unpack(), torch.from_numpy(expected))
