from typing import Any

import torch
from torch import Tensor


def upload(data: Any, beside: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """To the device of `beside`, without waiting for the forward pass that may be running there."""
    tensor = torch.as_tensor(data, dtype=dtype)
    return tensor if beside.is_cpu else tensor.pin_memory().to(beside.device, non_blocking=True)


def take(logits: Tensor, rows: Any) -> Tensor:
    return logits.index_select(0, upload(rows, logits))
