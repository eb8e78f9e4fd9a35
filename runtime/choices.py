"""What to run a model with: its precision, its network, and the operations under that."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from runtime.batch import LIMITS, Limits
from runtime.decoder import TunedNetwork
from runtime.errors import one_line, refusal
from runtime.families import describe
from runtime.families.fields import NoFamily, Unsupported
from runtime.geometry import Geometry
from runtime.network import Network
from runtime.operations import Operations, Precision
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.resources import usable_cores
from runtime.selfcheck import disagreement
from runtime.sizing import Units, cache_units
from runtime.weights.checkpoint import StoredWeights, stored_dtype
from runtime.weights.random import RandomWeights
from runtime.weights.source import Fetch, Progress, Weights

log = logging.getLogger("reins")

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# Each expert gets a small share of a step's rows, so it takes more rows to pay for reading it.
ROWS_WITH_EXPERTS = 1024


def choose_precision(
    options: ModelOptions, config: Any, device: torch.device, fetch: Fetch
) -> Precision:
    dtype = _choose_dtype(options, config, device, fetch)
    return Precision(dtype, options.quantize, int8_cache=options.kv_cache_dtype == "int8")


def _choose_dtype(
    options: ModelOptions, config: Any, device: torch.device, fetch: Fetch
) -> torch.dtype:
    if options.dtype != "auto":
        return DTYPES[options.dtype]
    stated: torch.dtype | None = config.dtype or config.get_text_config().dtype
    if not (stated or options.random_weights or getattr(config, "quantization_config", None)):
        stated = stored_dtype(options.folder, fetch)
    if not stated or stated.itemsize < 2 or (device.type == "cpu" and stated == torch.float16):
        stated = torch.bfloat16  # The CPU kernels have no float16.
    return stated


def tuned_network(
    options: ModelOptions, config: Any, device: torch.device, progress: Progress, fetch: Fetch
) -> TunedNetwork:
    """Raises `Unsupported` for a model that must take the stock path."""
    if options.remote_code and getattr(config, "auto_map", None):
        raise NoFamily("it runs its own code")
    weights: Weights
    if options.random_weights:
        weights = RandomWeights(device)
    elif options.gguf:
        from runtime.weights.gguf.weights import GgufWeights  # `gguf` would slow every start.

        weights = GgufWeights(options.gguf, options.folder, progress, fetch)
    else:
        weights = StoredWeights(options.folder, progress, fetch, config)
    try:
        decoder = describe(config, weights)
    except Unsupported as reason:
        if options.gguf:  # The stock path cannot read it.
            raise refusal(str(reason)) from reason
        raise
    parts = config, config.get_text_config(decoder=True)
    tied = any(getattr(part, "tie_word_embeddings", False) for part in parts)
    return TunedNetwork(decoder, weights, tied)


def choose_limits(geometry: Geometry, device: torch.device) -> Limits:
    limits = LIMITS[device.type]
    return limits._replace(rows=max(limits.rows, ROWS_WITH_EXPERTS)) if geometry.routing else limits


def tuned_operations(
    geometry: Geometry, precision: Precision, device: torch.device, rows: int, threads: int
) -> Operations:
    if device.type == "cuda":
        from runtime.cuda.operations import CudaOperations

        return CudaOperations(geometry, precision, device)
    from runtime.cpu.operations import CpuOperations

    return CpuOperations(geometry, precision, rows, threads)


def tuned_units(network: TunedNetwork, precision: Precision, device: torch.device) -> Units:
    limits = choose_limits(network.geometry, device)
    ops: Operations = TorchOperations(network.geometry, precision, device)
    if device.type == "cpu" and precision.dtype != torch.float16:  # Only these kernels pad.
        ops = tuned_operations(network.geometry, precision, device, limits.rows, threads=1)
    return cache_units(ops, ops.slot_bytes, limits.sequences)


def choose_operations(
    network: Network, precision: Precision, device: torch.device, threads: int | None
) -> Operations:
    """The tuned ones, if they agree with the reference here."""
    threads, geometry = threads or usable_cores(), network.geometry
    torch.set_num_threads(threads)
    rows = choose_limits(geometry, device).rows
    # The samples stand for the rounded weights, so the rest of the check can be stricter.
    unrounded = replace(precision, rounding=None)
    tuned = partial(
        tuned_operations, precision=unrounded, device=device, rows=rows, threads=threads
    )
    samples = network.packed_samples(precision)
    fault: str | None = "they have no float16"
    if device.type == "cuda" or precision.dtype != torch.float16:
        try:
            fault = disagreement(tuned, geometry, device, samples)
        except Exception as error:  # such as Triton finding no C compiler
            fault = one_line(error)
    if fault:
        log.warning("The tuned kernels are not used (%s). Plain PyTorch is, and is slower.", fault)
        return TorchOperations(geometry, precision, device)
    return tuned_operations(geometry, precision, device, rows, threads)
