"""A loaded model with its pool of KV pages: all that the scheduler sees of the runtime."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runtime.architecture import fits_decoder, read_architecture
from runtime.batch import LIMITS, PAGE_SIZE, Span
from runtime.checkpoint import Progress, RandomWeights, StoredWeights
from runtime.config import max_length, read_config
from runtime.decoder import FusedNetwork
from runtime.errors import LoadError, one_line
from runtime.network import Network
from runtime.operations import Geometry, Operations, Precision
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.resources import free_memory, usable_cores
from runtime.selfcheck import disagreement
from runtime.sizing import plan_cache
from runtime.state import State

log = logging.getLogger("reins")

# Of the memory left after the weights. A CPU's is shared with everything else on the machine.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.9}


class Model:
    def __init__(self, options: ModelOptions, progress: Progress = lambda _: None) -> None:
        config = read_config(options)
        self.device = _choose_device(options.device)
        precision = Precision(_choose_dtype(options.dtype, config, self.device), options.int8)
        self.precision = (
            str(precision.dtype).removeprefix("torch.") + ", int8 weights" * options.int8
        )
        self.limits = LIMITS[self.device.type]

        network = _choose_network(config, options, precision.dtype, self.device, progress)
        ops = _choose_operations(network, precision, self.device, options.threads)
        self.vocab_size = network.vocab_size
        self.recurrent = network.recurrent
        # `forward` returns before it is done, and its result may be dropped without harm.
        self.asynchronous = self.device.type == "cuda" and not self.recurrent
        # As shares of the rest of a row's cost: attending to one key, and computing logits.
        widths = sum(heads.queries * heads.size for heads in network.geometry.layers)
        self.attention_cost = 2 * widths / network.row_parameters
        self.output_cost = network.head_parameters / network.row_parameters

        page_bytes = max(ops.page_elements, 1) * ops.dtype.itemsize
        share = CACHE_SHARE[self.device.type] / (2 if self.recurrent else 1)  # half is for states
        plan = partial(plan_cache, options, max_length(config), page_bytes, share=share)
        plan(free_memory(self.device), network.weight_bytes(ops))
        network.load(ops)
        needed = self._trial(network, ops) if self.device.type == "cuda" else 0
        self.pages, self.max_length = plan(free_memory(self.device), needed)
        self.state_memory = max(self.pages * page_bytes, 64 << 20) if self.recurrent else 0
        ops.allocate_cache(self.pages if network.paged else 1)
        self._cache = ops.cache if network.paged else None
        self._run = network.runner()
        if self.device.type == "cuda" or not isinstance(ops, TorchOperations):
            torch.set_num_threads(1)  # what is left to it is too small to wake threads for

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Logits in float32, [outputs, vocabulary]. The next pass may overwrite them."""
        return self._run(spans)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def copy_page(self, source: int, target: int) -> None:
        if self._cache is not None:
            self._cache[target] = self._cache[source]

    def new_state(self) -> State | None:
        return State() if self.recurrent else None

    def _trial(self, network: Network, ops: Operations) -> int:
        """The working memory of the largest step, with room to sample from it."""
        pages = list(range(self.limits.rows // PAGE_SIZE))
        ops.allocate_cache(len(pages))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        span = Span([0] * self.limits.rows, 0, pages, self.limits.outputs, self.new_state())
        logits = network.runner()([span])
        return int(torch.cuda.max_memory_allocated() - before + 6 * logits.nbytes)


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name not in ("cpu", "cuda") and name not in (f"cuda:{index}" for index in range(64)):
        raise LoadError(f"There is no device {name!r}. Pass --device auto, cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise LoadError(
                f"PyTorch {torch.__version__} finds no device {name}. Pass --device cpu."
            )
        torch.cuda.set_device(device.index or 0)
    return device


def _choose_dtype(name: str, config: Any, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[
            name
        ]
    stated: torch.dtype = config.dtype or config.get_text_config().dtype or torch.float32
    if stated.itemsize < 2 or (device.type == "cpu" and stated == torch.float16):
        return torch.bfloat16  # the CPU kernels have no float16
    return stated


def _choose_network(
    config: Any, options: ModelOptions, dtype: torch.dtype, device: torch.device, progress: Progress
) -> Network:
    own_code = options.remote_code and getattr(config, "auto_map", None)
    if fits_decoder(config) and not own_code:
        weights = (
            RandomWeights(device)
            if options.random_weights
            else StoredWeights(options.folder, progress)
        )
        return FusedNetwork(read_architecture(config), weights)
    from runtime.stock.network import StockNetwork  # transformers' models take a while to import

    return StockNetwork(config, options, dtype, device)


def _choose_operations(
    network: Network, precision: Precision, device: torch.device, threads: int | None
) -> Operations:
    """The tuned ones, if they agree with the reference here."""
    threads = threads or usable_cores()
    torch.set_num_threads(threads)

    def tuned(geometry: Geometry) -> Operations:
        if device.type == "cuda":
            from runtime.cuda.operations import CudaOperations

            return CudaOperations(geometry, precision, device)
        from runtime.cpu.operations import CpuOperations

        return CpuOperations(geometry, precision, LIMITS["cpu"].rows, threads)

    fault: str | None = "they have no float16"
    if device.type == "cuda" or precision.dtype != torch.float16:
        head_norms = isinstance(network, FusedNetwork) and network.architecture.head_norms
        try:
            fault = disagreement(tuned, network.geometry, head_norms)
        except Exception as error:  # such as Triton finding no C compiler
            fault = one_line(error)
    if fault:
        log.warning("The tuned kernels are not used (%s). Plain PyTorch is, and is slower.", fault)
        return TorchOperations(network.geometry, precision, device)
    return tuned(network.geometry)
