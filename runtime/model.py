"""A loaded model with its pool of KV pages: all that the scheduler sees of the runtime."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime.architecture import Architecture, read_architecture
from runtime.batch import PAGE_SIZE, Span, flatten
from runtime.checkpoint import Progress, Weights, read_config
from runtime.decoder import Decoder
from runtime.errors import LoadError
from runtime.operations import Operations
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.resources import free_memory, usable_cores

MAX_ROWS = {"cpu": 384, "cuda": 2048}
# Of the memory left after the weights. A CPU's is shared with everything else on the machine.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.85}
WORKING_MEMORY = 256 << 20
SHORTEST_CONTEXT = 1024  # below this, an automatic choice would be of no use to anyone


class Model:
    def __init__(self, ops: Operations, weights: Weights, pages: int, max_length: int) -> None:
        model = ops.architecture
        self.device = ops.device
        self.precision = str(ops.dtype).removeprefix("torch.")
        self.vocab_size = model.vocab_size
        self.pages = pages
        self.max_length = max_length
        self.max_rows = MAX_ROWS[ops.device.type]
        # As shares of the rest of a row's cost: attending to one key, and computing logits.
        self.attention_cost = 2 * model.heads * model.head_size / model.layer_parameters
        self.output_cost = (
            model.vocab_size * model.hidden_size / model.layer_parameters / model.layers
        )
        decoder = Decoder(ops, weights)
        ops.allocate_cache(pages)
        self._cache = ops.cache
        self._run = ops.runner(decoder)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Logits in float32, [outputs, vocabulary]. The next pass may overwrite them."""
        return self._run(flatten(spans))

    def copy_page(self, source: int, target: int) -> None:
        self._cache[target] = self._cache[source]


def load_model(options: ModelOptions, progress: Progress = lambda _: None) -> Model:
    config = read_config(options.folder)
    architecture = read_architecture(config)
    device = _choose_device(options.device)
    dtype = _choose_dtype(options.dtype, config, device)
    ops = _choose_operations(architecture, dtype, device, options.threads or usable_cores())
    pages, max_length = _plan_memory(ops, options)
    return Model(ops, Weights(options.folder, progress), pages, max_length)


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name not in ("cpu", "cuda") and name not in (f"cuda:{index}" for index in range(64)):
        raise LoadError(f"There is no device {name!r}. Pass --device auto, cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise LoadError(f"PyTorch {torch.__version__} finds no device {name}. Pass --device cpu.")
    return device


def _choose_dtype(name: str, config: Any, device: torch.device) -> torch.dtype:
    dtype: torch.dtype = (config.dtype or torch.float32) if name == "auto" else getattr(torch, name)
    if name == "auto" and device.type == "cpu" and dtype == torch.float16:
        return torch.bfloat16  # the CPU kernels have no float16
    return dtype


def _choose_operations(
    architecture: Architecture, dtype: torch.dtype, device: torch.device, threads: int
) -> Operations:
    if device.type == "cpu" and dtype in (torch.float32, torch.bfloat16):
        from runtime.cpu.operations import CpuOperations  # Numba takes a while to import

        return CpuOperations(architecture, dtype, MAX_ROWS["cpu"], threads)
    return TorchOperations(architecture, dtype, device)


def _plan_memory(ops: Operations, options: ModelOptions) -> tuple[int, int]:
    """How many pages to allocate, and the longest sequence to serve with them."""
    model = ops.architecture
    wanted = options.max_model_len
    if wanted and wanted > model.max_length:
        raise LoadError(
            f"This model reads {model.max_length} tokens at most. Lower --max-model-len."
        )
    page_bytes = math.prod(ops.page_shape) * ops.dtype.itemsize
    least = -(-(wanted or min(model.max_length, SHORTEST_CONTEXT)) // PAGE_SIZE) * page_bytes
    weights = model.parameters * ops.dtype.itemsize
    free = free_memory(ops.device)
    spare = free - weights - WORKING_MEMORY
    budget = options.kv_cache_memory or max(least, int(spare * CACHE_SHARE[ops.device.type]))
    if budget > spare:
        remedy = "Choose a smaller model"
        if spare > 0:
            remedy = (
                "Lower --kv-cache-memory" if options.kv_cache_memory else "Lower --max-model-len"
            )
        raise LoadError(
            f"Not enough memory on {ops.device}: {_size(free)} is free, but the weights need "
            f"{_size(weights)}, the KV cache {_size(budget)} and the rest {_size(WORKING_MEMORY)}. "
            f"{remedy}, or free some memory."
        )
    pages = budget // page_bytes
    if pages * PAGE_SIZE < (wanted or 1):
        raise LoadError(
            f"A KV cache of {_size(budget)} holds only {pages * PAGE_SIZE} tokens. "
            f"Raise --kv-cache-memory to {_size(least)}, or lower --max-model-len."
        )
    return pages, wanted or min(model.max_length, pages * PAGE_SIZE)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{math.ceil(count / 2**20)} MiB"
