"""Has transformers load a model, and refuses one that it loads only in part."""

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
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or getattr(
        config, "auto_map", None
    )
    loader = AutoModelForCausalLM if known else AutoModelForImageTextToText
    settings = {
        "dtype": dtype,
        "attn_implementation": "eager",
        "trust_remote_code": options.remote_code,
    }
    text = config.get_text_config()
    is_separable = type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    outline_loader, outline_config = (
        (AutoModelForCausalLM, text) if is_separable else (loader, config)
    )
    quantization = _dequantizing(config, options)
    try:
        with torch.device("meta"):
            outline = outline_loader.from_config(outline_config, **settings)
        _check_memory(sum(p.numel() for p in outline.parameters()) * dtype.itemsize, device)
        if options.random_weights:
            with device:
                return _text_only(outline_loader.from_config(outline_config, **settings).eval())
        weight_files(options.folder, fetch)
        model, report = loader.from_pretrained(
            options.folder,
            use_safetensors=True,
            device_map=device,
            output_loading_info=True,
            **settings | quantization,
        )
    except LoadError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise refusal(f"transformers cannot load it ({one_line(error)})") from error
    if missing := sorted(
        k for k in report["missing_keys"] if not any(s in k for s in NON_TEXT_MODALITIES)
    ):
        raise LoadError(f"The checkpoint has no tensor {missing[0]}. Check that it is complete.")
    if unapplied := sorted(k for k in report["unexpected_keys"] if ".weight_scale" in k):
        raise refusal(f"transformers does not apply its scales, such as {unapplied[0]}")
    return _text_only(model)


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
