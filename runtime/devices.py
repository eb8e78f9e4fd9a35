"""Chooses the device, and says why if a GPU is there but cannot be used."""

import logging
import warnings
from pathlib import Path

import torch

from runtime.errors import LoadError, one_line

log = logging.getLogger("reins")

NVIDIA_DEVICE = Path("/dev/nvidiactl")
# In torch's words, the machine has no GPU to use. Any other reason is one that a user can fix.
_NO_GPU = ("Found no NVIDIA driver", "not compiled with CUDA", "No CUDA GPUs are available")


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda", *(f"cuda:{index}" for index in range(64))):
        raise LoadError(f"There is no device {name!r}. Pass --device auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device(name)
    fault = _cuda_fault()
    if fault and name == "auto":
        if NVIDIA_DEVICE.exists() or not any(words in fault for words in _NO_GPU):
            log.warning("The CPU serves, because CUDA does not start: %s", fault)
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if fault or (device.index or 0) >= torch.cuda.device_count():
        raise LoadError(f"{fault or f'There is no device {name}.'} Fix that, or pass --device cpu.")
    torch.cuda.set_device(device.index or 0)
    return device


def _cuda_fault() -> str | None:
    """`is_available` would only say no. This has the reason, such as a driver that is too old."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "for the CPU"
        return f"{one_line(error).rstrip('.')}. PyTorch {torch.__version__} is built {build}."
    return None
