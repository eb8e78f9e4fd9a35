"""A forward pass as data: instructions, and the context that they all read."""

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
    stored: Kind  # of weights
    operand: Kind  # of the left side of products


def record_type(fields: Any) -> np.dtype:
    """The layout in memory of a NamedTuple of numbers, kinds, or other such tuples. A kernel is
    compiled for each layout, so a kind in its arguments chooses its code.
    """
    plain = {int: np.int64, bool: np.int64, float: np.float64}

    def field_type(annotation: Any, value: Any) -> Any:
        return value.dtype if annotation is Kind else plain.get(annotation) or record_type(value)

    annotations = type(fields).__annotations__.items()
    layout = [(name, field_type(kind, getattr(fields, name))) for name, kind in annotations]
    return np.dtype(layout, align=True)
