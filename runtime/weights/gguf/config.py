"""The transformers config that a GGUF file's source checkpoint had."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from runtime.errors import LoadError, one_line, refusal
from runtime.weights.gguf.architectures import ARCHITECTURES, Settings
from runtime.weights.gguf.files import Files
from runtime.weights.gguf.header import Header
from runtime.weights.gguf.metadata import (
    LARGEST_COUNT,
    LARGEST_WIDTH,
    LONGEST_CONTEXT,
    Metadata,
    damaged,
)
from runtime.weights.gguf.rope import DIVISORS, llama3_scaling, rope_parameters

_COMPANIONS = {"adapter": "a LoRA adapter", "mmproj": "an mmproj", "imatrix": "an imatrix"}


def config_from(header: Header, folder: Path | None = None) -> Any:
    """If the files are in `folder` already, Llama 3's rope is read from them and not assumed."""
    metadata = Metadata(header, _architecture(header))
    _check_generates_text(metadata)
    settings = _common(metadata)
    settings |= ARCHITECTURES[metadata.architecture](metadata, settings)
    if metadata.has(DIVISORS) and metadata.architecture != "gemma4":
        if settings.get("rope_parameters", {}).get("rope_type") != "default":
            raise refusal(f"it has {DIVISORS} beside another scaling of its rope")
        divisors = read_divisors(Files(header, folder)) if folder else None
        settings["rope_parameters"] |= llama3_scaling(metadata, settings["hidden_size"], divisors)
    metadata.check_understood()
    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:  # transformers raises many kinds, some from its own dependencies
        raise damaged(f"its settings do not fit together ({one_line(error)})") from error


def read_divisors(files: Files) -> Tensor | None:
    """None if the model has none, or if they are not downloaded yet."""
    if DIVISORS not in files or not files.is_downloaded(DIVISORS):
        return None
    divisors = files.rows(DIVISORS, ())
    if not 0 < divisors.shape[0] <= LARGEST_COUNT:
        raise damaged(f"its tensor {DIVISORS} has {divisors.shape[0]} elements")
    return divisors.whole().float()


def _architecture(header: Header) -> str:
    name = str(header.metadata.get("general.architecture", ""))
    kind = "mmproj" if name == "clip" else str(header.metadata.get("general.type"))
    if kind in _COMPANIONS:
        raise LoadError(f"This GGUF file is {_COMPANIONS[kind]}. Choose the model's own file.")
    if not name:
        raise damaged("it has no general.architecture")
    if name not in ARCHITECTURES:
        raise refusal(f"its GGUF architecture is {name!r:.40}")
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise refusal("its weights need a Hadamard transform of their inputs")
    return name


def _check_generates_text(metadata: Metadata) -> None:
    if metadata.get("pooling_type", 0) or not metadata.get("attention.causal", True):
        raise refusal("it embeds or ranks text, and does not generate it")
    layers = metadata.layers_with("attn_norm.weight")
    if missing := set(range(metadata.layers)).difference(layers):
        raise LoadError(
            f"This GGUF file lacks layer {min(missing)} of {metadata.layers}. It is damaged, or "
            "is only a draft head. Choose the model's own file."
        )


def _common(metadata: Metadata) -> Settings:
    """As Llama's config names them."""
    width = metadata.count("embedding_length", most=LARGEST_WIDTH)
    heads = metadata.count("attention.head_count")
    head_size = metadata.count("attention.key_length", width // heads)
    # A hybrid states zero for its layers that have no attention.
    kv_heads = max(metadata.by_layer("attention.head_count_kv", heads))
    if not kv_heads or not head_size:
        raise refusal("it has no attention layer")
    settings = {
        "dtype": torch.bfloat16,
        "vocab_size": metadata.shape("token_embd.weight", axes=2)[0],
        "tie_word_embeddings": not metadata.has("output.weight"),
        "max_position_embeddings": metadata.count("context_length", most=LONGEST_CONTEXT),
        "num_hidden_layers": metadata.layers,
        "hidden_size": width,
        "intermediate_size": metadata.layer_shape("ffn_down.weight", axes=2)[1],
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "rope_parameters": rope_parameters(metadata, head_size),
    }
    # The tokenizer has these, and a class's defaults may lie outside this vocabulary.
    return settings | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
