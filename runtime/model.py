"""A loaded model with its pages and state slots: all that the scheduler sees of the runtime."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime.batch import LIMITS, PAGE_SIZE, Limits, Span
from runtime.config import max_length, read_config
from runtime.decoder import TunedNetwork
from runtime.devices import choose_device
from runtime.errors import one_line, refusal
from runtime.families import describe
from runtime.families.fields import Unsupported
from runtime.geometry import Geometry
from runtime.network import Network
from runtime.operations import Operations, Precision
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.resources import free_memory, usable_cores
from runtime.selfcheck import disagreement
from runtime.sizing import CachePlan, Units, check_length, plan_cache
from runtime.weights.checkpoint import StoredWeights, stored_dtype
from runtime.weights.gguf.weights import GgufWeights
from runtime.weights.random import RandomWeights
from runtime.weights.source import Fetch, Progress, Weights, no_fetch

log = logging.getLogger("reins")

# Of the memory left after the weights. A CPU's is shared with everything else on the machine.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.9}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# Each expert gets a small share of a step's rows, so it takes more rows to pay for reading it.
ROWS_WITH_EXPERTS = 1024
SLOTS_FOR_EACH_SEQUENCE = 4  # its own, and snapshots of its last turns
UNPAGED_SLOTS = 8


class Model:
    def __init__(
        self, options: ModelOptions, progress: Progress = lambda _: None, fetch: Fetch = no_fetch
    ) -> None:
        config = read_config(options)
        self.own_length = max_length(config)
        check_length(options, self.own_length)
        self.device = choose_device(options.device)
        precision = Precision(_choose_dtype(options, config, self.device, fetch), options.int8)
        self.precision = str(precision.dtype).removeprefix("torch.")
        if options.int8:
            self.precision += ", int8 weights"

        network = _choose_network(config, options, precision.dtype, self.device, progress, fetch)
        self.limits = LIMITS[self.device.type]
        if network.geometry.routing:
            self.limits = self.limits._replace(rows=max(self.limits.rows, ROWS_WITH_EXPERTS))
        ops = _choose_operations(network, precision, self.device, options.threads, self.limits.rows)
        self._network, self._ops = network, ops
        self.path = "tuned" if isinstance(network, TunedNetwork) else "stock"
        if type(ops) is TorchOperations:
            self.path = "plain"
        self.vocab_size = network.vocab_size
        self.most_revocable = network.most_revocable
        self.cost_shares = network.cost_shares()

        self.pages, self.slots, self.max_length = self._load(options)
        if self.slots:  # The rest are left for snapshots.
            running = min(self.limits.sequences, self.slots - math.ceil(self.slots / 4))
            self.limits = self.limits._replace(sequences=running)
        self.can_roll_back = self.most_revocable > 0 or not self.slots
        # `forward` returns before it is done, and its result may be dropped without harm.
        self.asynchronous = self.device.type == "cuda" and self.can_roll_back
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
        if self._network.paged:
            self._ops.cache[target] = self._ops.cache[source]

    def copy_state(self, source: int, target: int) -> None:
        self._network.copy_state(source, target)

    def _load(self, options: ModelOptions) -> CachePlan:
        """Loads the weights if they leave room for a cache, and then allocates that."""
        network, ops = self._network, self._ops
        self._plan(options, network.weight_bytes(ops))
        network.load(ops)
        longest = options.max_model_len or self.own_length
        plan = self._plan(options, self._trial(longest) if self.device.type == "cuda" else 0)
        ops.allocate_cache(plan.pages if network.paged else 1, plan.slots)
        return plan

    def _plan(self, options: ModelOptions, needed: int) -> CachePlan:
        page_bytes, slot_bytes = max(self._ops.page_bytes, 1), self._network.slot_bytes(self._ops)
        units = Units(page_bytes, slot_bytes, SLOTS_FOR_EACH_SEQUENCE * self.limits.sequences)
        if not self._network.paged:  # Each slot may hold its own copy of every page's contents.
            units = Units(page_bytes * UNPAGED_SLOTS, slot_bytes, UNPAGED_SLOTS)
        free, share = free_memory(self.device), CACHE_SHARE[self.device.type]
        return plan_cache(options, self.own_length, units, free, needed, share)

    def _trial(self, longest: int) -> int:
        """The working memory of the largest step, with room to sample from it."""
        self._ops.allocate_cache(pages=1, slots=1)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        logits = self._network.runner()(largest_step(self.limits, longest))
        return int(torch.cuda.max_memory_allocated() - before + 6 * logits.nbytes)


def largest_step(limits: Limits, longest: int) -> list[Span]:
    """As many rows and outputs as a step may have, in sequences no longer than the model reads."""
    spans, outputs, length = [], limits.outputs, min(longest, limits.rows)
    for start in range(0, limits.rows, length):
        rows = min(length, limits.rows - start)
        # They all overwrite one page and one state, since only the step's memory is measured.
        pages = [0] * math.ceil(rows / PAGE_SIZE)
        spans.append(Span([0] * rows, 0, pages, min(rows, outputs)))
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
    if not (options.remote_code and getattr(config, "auto_map", None)):
        quantization = getattr(config, "quantization_config", None) or {}
        weights: Weights
        if options.random_weights:
            weights = RandomWeights(device)
        elif options.gguf:
            weights = GgufWeights(options.gguf, options.folder, progress, fetch)
        else:
            block = quantization.get("weight_block_size")
            weights = StoredWeights(options.folder, progress, fetch, block)
        try:
            if decoder := describe(config, weights):
                parts = config, config.get_text_config(decoder=True)
                tied = any(getattr(part, "tie_word_embeddings", False) for part in parts)
                return TunedNetwork(decoder, weights, tied)
        except Unsupported as reason:
            if options.gguf:  # The stock path cannot read it.
                raise refusal(str(reason)) from reason
            log.warning("This model takes the slower, stock path, because %s.", reason)
    from runtime.stock.network import StockNetwork  # transformers' models take a while to import

    return StockNetwork(config, options, dtype, device, fetch)


def _choose_operations(
    network: Network, precision: Precision, device: torch.device, threads: int | None, rows: int
) -> Operations:
    """The tuned ones, if they agree with the reference here."""
    threads = threads or usable_cores()
    torch.set_num_threads(threads)

    def tuned(geometry: Geometry) -> Operations:
        if device.type == "cuda":
            from runtime.cuda.operations import CudaOperations

            return CudaOperations(geometry, precision, device)
        from runtime.cpu.operations import CpuOperations

        return CpuOperations(geometry, precision, rows, threads)

    fault: str | None = "they have no float16"
    if device.type == "cuda" or precision.dtype != torch.float16:
        try:
            fault = disagreement(tuned, network.geometry, device)
        except Exception as error:  # such as Triton finding no C compiler
            fault = one_line(error)
    if fault:
        log.warning("The tuned kernels are not used (%s). Plain PyTorch is, and is slower.", fault)
        return TorchOperations(network.geometry, precision, device)
    return tuned(network.geometry)
