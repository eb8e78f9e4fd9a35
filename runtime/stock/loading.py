"""Has transformers load a model, and refuses one that it loads only in part."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from runtime.errors import LoadError, one_line, refusal
from runtime.options import ModelOptions
from runtime.resources import free_memory
from runtime.weights.checkpoint import weight_files
from runtime.weights.names import NON_TEXT_MODALITIES
from runtime.weights.quantized.methods import METHODS, read_quantization
from runtime.weights.source import Fetch


def load_stock(
    config: Any, options: ModelOptions, dtype: torch.dtype, device: torch.device, fetch: Fetch
) -> Any:
    transformers.logging.disable_progress_bar()
    settings, quantization = _settings(options, dtype), _dequantizing(config, options)
    _check_memory(stock_bytes(config, options, dtype), device)
    with _refusing():
        if options.random_weights:
            with device:
                return _text_only(_untrained(config, settings).eval())
        weight_files(options.folder, fetch)
        model, report = _loader(config).from_pretrained(
            options.folder,
            use_safetensors=True,
            device_map=device,
            output_loading_info=True,
            **settings | quantization,
        )
    if missing := sorted(
        k for k in report["missing_keys"] if not any(s in k for s in NON_TEXT_MODALITIES)
    ):
        raise LoadError(f"The checkpoint has no tensor {missing[0]}. Check that it is complete.")
    if unapplied := sorted(k for k in report["unexpected_keys"] if ".weight_scale" in k):
        raise refusal(f"transformers does not apply its scales, such as {unapplied[0]}")
    return _text_only(model)


def stock_bytes(config: Any, options: ModelOptions, dtype: torch.dtype) -> int:
    _dequantizing(config, options)  # This refuses what cannot be read.
    with _refusing(), torch.device("meta"):
        outline = _untrained(config, _settings(options, dtype))
    return int(sum(parameter.numel() for parameter in outline.parameters()) * dtype.itemsize)


def _settings(options: ModelOptions, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "attn_implementation": "eager",
        "trust_remote_code": options.remote_code,
    }


def _loader(config: Any) -> Any:
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    has_code = getattr(config, "auto_map", None)
    return AutoModelForCausalLM if is_known or has_code else AutoModelForImageTextToText


def _untrained(config: Any, settings: dict[str, Any]) -> Any:
    """The text model alone, where it can be built without the rest."""
    if type(text := config.get_text_config()) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = text
    return _loader(config).from_config(config, **settings)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise refusal(f"transformers cannot load it ({one_line(error)})") from error


def _dequantizing(config: Any, options: ModelOptions) -> dict[str, Any]:
    if not (method := read_quantization(config, options.folder).method):
        return {}
    if not (name := METHODS[method].stock_config):
        known = " and ".join(each for each in METHODS if METHODS[each].stock_config)
        raise refusal(
            f"it is quantised with {method}, and for a model that is off the tuned "
            f"path only {known} can be read"
        )
    return {"quantization_config": getattr(transformers, name)(dequantize=True)}


def _check_memory(needed: int, device: torch.device) -> None:
    if needed > (free := free_memory(device)):
        raise LoadError(
            f"Not enough memory: {free / 2**30:.1f} GiB is free, but the weights need "
            f"{needed / 2**30:.1f} GiB. Choose a smaller model, or free some memory."
        )


def _text_only(model: Any) -> Any:
    for owner in (model, model.base_model):
        for name, _ in list(owner.named_children()):
            if any(modality in name for modality in NON_TEXT_MODALITIES):
                setattr(owner, name, None)
    return model.requires_grad_(False)
