"""A forward pass as data: instructions, and the context that they all read."""

from functools import cache
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runtime.batch import Batch
from runtime.cpu.machine import Kind

Address: TypeAlias = int  # 0 stands for none


class Instruction(NamedTuple):
    kernel: ModuleType
    arguments: Any  # the kernel's `Arguments`


class Context(NamedTuple):
    batch: Batch
    cos: np.ndarray
    sin: np.ndarray
    query_scales: np.ndarray  # empty if the model has none
    rows: int
    threads: int
    stored: Kind  # of weights and of the cache
    operand: Kind  # of the left side of products


@cache
def record_type(fields: Any) -> np.dtype:
    """The layout in memory of a NamedTuple of numbers, or of other such tuples."""
    plain = {int: np.int64, bool: np.int64, float: np.float64}
    kinds = fields.__annotations__.items()
    return np.dtype([(name, plain.get(kind) or record_type(kind)) for name, kind in kinds])
