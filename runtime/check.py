"""Plans a model's memory from its small files alone."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from runtime.batch import PAGE_SIZE, pages_for
from runtime.choices import choose_precision, tuned_network, tuned_units
from runtime.config import max_length, read_config
from runtime.devices import choose_device
from runtime.errors import LoadError, refusal
from runtime.families.fields import Unsupported
from runtime.int8_cache import SCALE_BYTES
from runtime.operations import Precision
from runtime.options import ModelOptions
from runtime.report import Report
from runtime.resources import free_memory
from runtime.sizing import Units, check_length, plan_on
from runtime.weights.source import no_fetch


def check(options: ModelOptions) -> Report:
    config, device = read_config(options), choose_device(options.device)
    longest = max_length(config)
    check_length(options, longest)
    precision = choose_precision(replace(options, random_weights=True), config, device, no_fetch)
    with suppress(LoadError):  # The config may leave the type to weights that are not here.
        precision = choose_precision(options, config, device, no_fetch)
    why_not_tuned = problem = None
    try:
        network = tuned_network(options, config, device, lambda _: None, no_fetch)
        format, weight_bytes = network.format, network.weight_bytes(precision)
        units = tuned_units(network, precision, device)
    except Unsupported as reason:
        why_not_tuned, format = str(reason), "safetensors"
        weight_bytes, units = _stock_sizes(options, config, precision)
    try:
        context = plan_on(device, options, longest, units, weight_bytes).max_length
    except LoadError as error:
        context, problem = 0, str(error)
    length = options.max_model_len or context or longest
    return Report(
        tuned=not why_not_tuned,
        why_not_tuned=why_not_tuned,
        format=format,
        device=str(device),
        dtype=str(precision.dtype).removeprefix("torch."),
        kv_cache_dtype=str(precision.cache_dtype).removeprefix("torch."),
        quantize=options.quantize,
        weight_bytes=weight_bytes,
        token_bytes=units.bytes_to_run(length) // (pages_for(length) * PAGE_SIZE),
        sized_for=length,
        window_bytes=units.bytes_to_run(length) - pages_for(length) * units.page_bytes,
        state_bytes=units.slot_bytes,
        free_bytes=free_memory(device),
        model_context=longest,
        context=context,
        problem=problem,
    )


def _stock_sizes(options: ModelOptions, config: Any, precision: Precision) -> tuple[int, Units]:
    """Only running it shows its layers, so they are all taken to have ordinary attention."""
    from runtime.stock.loading import stock_bytes

    weight_bytes = stock_bytes(config, options, precision.dtype)
    text = config.get_text_config(decoder=True)
    if not (heads := getattr(text, "num_attention_heads", None)):
        raise refusal("it has no attention layer")
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    size = getattr(text, "head_dim", None) or text.hidden_size // heads
    head_bytes = size + SCALE_BYTES if precision.int8_cache else size * precision.dtype.itemsize
    token_bytes = 2 * text.num_hidden_layers * kv_heads * head_bytes
    return weight_bytes, Units(token_bytes * PAGE_SIZE, 0, 0)
