"""A loaded model with its pool of KV pages: all that the scheduler sees of the runtime."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runtime.architecture import fits_decoder, read_architecture
from runtime.batch import LIMITS, PAGE_SIZE, Limits, Span
from runtime.checkpoint import Fetch, Progress, RandomWeights, StoredWeights, no_fetch, stored_dtype
from runtime.config import max_length, read_config
from runtime.decoder import FusedNetwork
from runtime.devices import choose_device
from runtime.errors import one_line
from runtime.network import Network
from runtime.operations import Geometry, Operations, Precision
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.resources import free_memory, usable_cores
from runtime.selfcheck import disagreement
from runtime.sizing import check_length, plan_cache
from runtime.state import State

log = logging.getLogger("reins")

# Of the memory left after the weights. A CPU's is shared with everything else on the machine.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.9}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Model:
    def __init__(
        self, options: ModelOptions, progress: Progress = lambda _: None, fetch: Fetch = no_fetch
    ) -> None:
        config = read_config(options)
        self.own_length = max_length(config)
        check_length(options, self.own_length)
        self.device = choose_device(options.device)
        precision = Precision(_choose_dtype(options, config, self.device, fetch), options.int8)
        self.precision = (
            str(precision.dtype).removeprefix("torch.") + ", int8 weights" * options.int8
        )
        self.limits = LIMITS[self.device.type]

        network = _choose_network(config, options, precision.dtype, self.device, progress, fetch)
        ops = self._ops = _choose_operations(network, precision, self.device, options.threads)
        self.path = "tuned" if isinstance(network, FusedNetwork) else "stock"
        if type(ops) is TorchOperations:
            self.path = "plain"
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
        plan = partial(plan_cache, options, self.own_length, page_bytes, share=share)
        plan(free_memory(self.device), network.weight_bytes(ops))
        network.load(ops)
        longest = options.max_model_len or self.own_length
        needed = self._trial(network, ops, longest) if self.device.type == "cuda" else 0
        self.pages, self.max_length = plan(free_memory(self.device), needed)
        self.state_memory = max(self.pages * page_bytes, 64 << 20) if self.recurrent else 0
        ops.allocate_cache(self.pages if network.paged else 1)
        self._cache = ops.cache if network.paged else None
        self._run = network.runner()
        if self.device.type == "cuda" or not isinstance(ops, TorchOperations):
            torch.set_num_threads(1)  # what is left to it is too small to wake threads for

    @property
    def has_graphs(self) -> bool:
        """It is known once a pass has run."""
        return self._ops.has_graphs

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

    def _trial(self, network: Network, ops: Operations, longest: int) -> int:
        """The working memory of the largest step, with room to sample from it."""
        ops.allocate_cache(self.limits.rows // PAGE_SIZE)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        logits = network.runner()(largest_step(self.limits, longest, self.new_state))
        return int(torch.cuda.max_memory_allocated() - before + 6 * logits.nbytes)


def largest_step(limits: Limits, longest: int, new_state: Callable[[], State | None]) -> list[Span]:
    """As many rows and outputs as a step may have, in sequences no longer than the model reads."""
    spans, outputs, length = [], limits.outputs, min(longest, limits.rows)
    for start in range(0, limits.rows, length):
        rows = min(length, limits.rows - start)
        # The sequences may overwrite each other's pages, since only the step's memory is measured.
        pages = list(range(math.ceil(rows / PAGE_SIZE)))
        spans.append(Span([0] * rows, 0, pages, min(rows, outputs), new_state()))
        outputs -= spans[-1].outputs
    return spans[: limits.sequences]


def _choose_dtype(
    options: ModelOptions, config: Any, device: torch.device, fetch: Fetch
) -> torch.dtype:
    stated: torch.dtype | None = config.dtype or config.get_text_config().dtype
    if options.dtype != "auto":
        return DTYPES[options.dtype]
    if not stated and (options.random_weights or getattr(config, "quantization_config", None)):
        return torch.bfloat16
    stated = stated or stored_dtype(options.folder, fetch)
    if stated.itemsize < 2 or (device.type == "cpu" and stated == torch.float16):
        return torch.bfloat16  # the CPU kernels have no float16
    return stated


def _choose_network(
    config: Any,
    options: ModelOptions,
    dtype: torch.dtype,
    device: torch.device,
    progress: Progress,
    fetch: Fetch,
) -> Network:
    own_code = options.remote_code and getattr(config, "auto_map", None)
    if fits_decoder(config) and not own_code:
        weights = (
            RandomWeights(device)
            if options.random_weights
            else StoredWeights(options.folder, progress, fetch)
        )
        return FusedNetwork(read_architecture(config), weights)
    from runtime.stock.network import StockNetwork  # transformers' models take a while to import

    return StockNetwork(config, options, dtype, device, fetch)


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
