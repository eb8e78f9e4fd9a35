"""A forward pass as data: a table of instructions, and what they all read."""

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runtime.batch import Batch
from runtime.cpu.machine import Kind


class Code(IntEnum):
    EMBED = 0
    NORM = 1
    QUANTIZE = 2
    LINEAR = 3
    GATED = 4
    ROTATE = 5
    ATTEND = 6
    KEEP = 7


_INTEGERS = (
    "code",
    "outputs_only",  # it runs on the rows that need logits, and not on all
    "source",  # an address
    "source_stride",  # in elements
    "target",
    "target_stride",
    "weight",  # the address of a matrix or of a norm's weight, or 0
    "bias",  # or attention's sinks
    "scales",  # of an int8 matrix's columns
    "row_scales",  # of the int16 rows that it multiplies
    "depth",  # of a product
    "width",  # of the result; for attention, of a head padded to whole panels
    "accumulate",
    "cache",  # the address of this layer's part of page 0
    "page_stride",
    "kv_heads",
    "group",  # queries for each kv head
    "head_size",
    "window",
)
_REALS = ("epsilon", "scale", "softcap")
FIELDS = _INTEGERS + _REALS
INSTRUCTION = np.dtype([(name, np.int64 if name in _INTEGERS else np.float64) for name in FIELDS])
Instruction: TypeAlias = Any  # one record of that type


class Context(NamedTuple):
    batch: Batch
    cos: np.ndarray
    sin: np.ndarray
    rows: int
    threads: int
    stored: Kind  # of weights and of the cache
    operand: Kind  # of the left side of products
