"""A forward pass as data: a table of instructions, and what they all read."""

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runtime.batch import Batch
from runtime.cpu.machine import Kind


class Code(IntEnum):
    EMBED = 0
    NORM = 1
    LINEAR = 2
    GATED = 3
    ROTATE = 4
    ATTEND = 5
    KEEP = 6


FIELDS = (
    "code",
    "outputs_only",  # it runs on the rows that need logits, and not on all
    "source",  # an address
    "source_stride",  # in elements
    "target",
    "target_stride",
    "weight",  # the address of a matrix or a norm's weight, or 0
    "bias",
    "depth",  # of a product
    "width",  # of the result
    "accumulate",
    "cache",  # the address of this layer's part of page 0
    "window",
)
INSTRUCTION = np.dtype([(name, np.int64) for name in FIELDS])
Instruction: TypeAlias = Any  # one record of that type


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    padded_head: int  # a whole number of panels
    page_stride: int  # in elements
    norm_epsilon: float


class Context(NamedTuple):
    batch: Batch
    cos: np.ndarray
    sin: np.ndarray
    sizes: Sizes
    threads: int
    stored: Kind  # of weights and of the cache
    operand: Kind  # of the left side of products
