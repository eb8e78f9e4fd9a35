"""A loaded model with its pages and state slots: all that the scheduler sees of the runtime."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime.batch import Limits, Span, pages_for
from runtime.choices import (
    choose_limits,
    choose_operations,
    choose_precision,
    tuned_network,
    tuned_units,
)
from runtime.config import max_length, read_config
from runtime.decoder import TunedNetwork
from runtime.devices import choose_device
from runtime.families.fields import NoFamily, Unsupported
from runtime.fingerprint import fingerprint
from runtime.network import Network
from runtime.operations import Precision
from runtime.options import ModelOptions
from runtime.paging import Sliding
from runtime.reference import TorchOperations
from runtime.sizing import CachePlan, Units, cache_units, check_length, plan_on
from runtime.transfers import Transfers
from runtime.weights.source import Fetch, Progress, no_fetch

log = logging.getLogger("reins")

UNPAGED_SLOTS = 8


class Model:
    def __init__(
        self, options: ModelOptions, progress: Progress = lambda _: None, fetch: Fetch = no_fetch
    ) -> None:
        config = read_config(options)
        self.own_length = max_length(config)
        check_length(options, self.own_length)
        self.device = choose_device(options.device)
        precision = choose_precision(options, config, self.device, fetch)
        network = self._find_network(options, config, precision, progress, fetch)
        self.precision = str(precision.dtype).removeprefix("torch.")
        self.format = network.format
        if options.quantize:
            self.format += f", with --quantize {options.quantize}"
        self.limits = choose_limits(network.geometry, self.device)
        ops = choose_operations(network, precision, self.device, options.threads)
        self._network, self._ops = network, ops
        self.fingerprint = fingerprint(options, ops)
        self.path = "tuned" if isinstance(network, TunedNetwork) else "stock"
        if type(ops) is TorchOperations:
            self.path = "plain"
        self.vocab_size = network.vocab_size
        self.most_revocable = network.most_revocable
        self.sliding = ops.layout.sliding if network.paged else Sliding()
        self.cost_shares = network.cost_shares()

        if not isinstance(ops, TorchOperations):
            torch.set_num_threads(1)  # The CPU's operations have threads of their own.
        self.pages, self.slots, self.max_length = self._load(options)
        if self.slots:  # The rest are left for snapshots.
            running = min(self.limits.sequences, self.slots - math.ceil(self.slots / 4))
            self.limits = self.limits._replace(sequences=running)
        self.can_roll_back = self.most_revocable > 0 or not self.slots
        # `forward` returns before it is done, and its result may be dropped without harm.
        self.asynchronous = self.device.type == "cuda" and self.can_roll_back
        # A stock model's state is a Python object, and cannot be copied as bytes.
        is_plain_memory = network.slot_bytes(ops) == ops.slot_bytes and network.paged
        self.transfers = Transfers(ops) if is_plain_memory else None
        self._run = network.runner()
        if self.device.type == "cuda":
            torch.set_num_threads(1)  # what is left to it is too small to wake threads for

    @property
    def has_graphs(self) -> bool:
        """It is known once a pass has run."""
        return self._ops.has_graphs

    @property
    def cache_tokens(self) -> int:
        """The longest sequence that the pages could hold."""
        return self.sliding.longest_within(self.pages)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Logits in float32, [outputs, vocabulary]. The next pass may overwrite them."""
        return self._run(spans)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """A page may be both a source and a target."""
        if self._network.paged:
            copies = [self._ops.cache[source].clone() for source in sources]
            for target, copy in zip(targets, copies, strict=True):
                self._ops.cache[target] = copy

    def copy_state(self, source: int, target: int) -> None:
        self._network.copy_state(source, target)

    def _find_network(
        self,
        options: ModelOptions,
        config: Any,
        precision: Precision,
        progress: Progress,
        fetch: Fetch,
    ) -> Network:
        """Downloads its weights, unless it is already clear that they would not fit."""
        try:
            network = tuned_network(options, config, self.device, progress, fetch)
        except Unsupported as reason:
            if not isinstance(reason, NoFamily):
                log.warning("This model takes the slower, stock path, because %s.", reason)
            from runtime.stock.network import StockNetwork  # It takes a while to import.

            return StockNetwork(config, options, precision.dtype, self.device, fetch)
        units = tuned_units(network, precision, self.device)
        plan_on(self.device, options, self.own_length, units, network.weight_bytes(precision))
        network.download()
        return network

    def _load(self, options: ModelOptions) -> CachePlan:
        """Loads the weights if they leave room for a cache, and then allocates that."""
        network, ops = self._network, self._ops
        self._plan(options, network.weight_bytes(ops.precision))
        network.load(ops)
        longest = options.max_model_len or self.own_length
        plan = self._plan(options, self._trial(longest) if self.device.type == "cuda" else 0)
        ops.allocate_cache(plan.pages if network.paged else 1, plan.slots)
        return plan

    def _plan(self, options: ModelOptions, needed: int) -> CachePlan:
        slot_bytes = self._network.slot_bytes(self._ops)
        units = cache_units(self._ops, slot_bytes, self.limits.sequences)
        if not self._network.paged:  # Each slot may hold its own copy of every page's contents.
            page_bytes = units.page_bytes * (1 + units.sliding.pages)
            units = Units(page_bytes * UNPAGED_SLOTS, slot_bytes, UNPAGED_SLOTS)
        return plan_on(self.device, options, self.own_length, units, needed)

    def _trial(self, longest: int) -> int:
        """The working memory of the largest step, with room to sample from it."""
        self._ops.allocate_cache(pages=1 + self.sliding.pages, slots=1)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        spans = [self.sliding.spread(span) for span in largest_step(self.limits, longest)]
        logits = self._network.runner()(spans)
        return int(torch.cuda.max_memory_allocated() - before + 6 * logits.nbytes)


def largest_step(limits: Limits, longest: int) -> list[Span]:
    """As many rows and outputs as a step may have, in sequences no longer than the model reads."""
    spans, outputs, length = [], limits.outputs, min(longest, limits.rows)
    for start in range(0, limits.rows, length):
        rows = min(length, limits.rows - start)
        # They all overwrite one page and one state, since only the step's memory is measured.
        pages = [0] * pages_for(rows)
        spans.append(Span([0] * rows, 0, pages, min(rows, outputs)))
        outputs -= spans[-1].outputs
    return spans[: limits.sequences]
