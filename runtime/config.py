"""A checkpoint's config, and what it says about whether and how far the model can be served."""

from collections.abc import Iterator
from typing import Any

from transformers import AutoConfig

from runtime.errors import LoadError, one_line, refusal
from runtime.options import ModelOptions

UNSTATED_LENGTH = 4096


def read_config(options: ModelOptions) -> Any:
    if options.gguf:
        from runtime.weights.gguf.config import config_from  # `gguf` would slow every start.

        return config_from(options.gguf, options.folder)
    try:
        config = AutoConfig.from_pretrained(options.folder, trust_remote_code=options.remote_code)
    except Exception as error:  # transformers raises many kinds, some from its own dependencies
        if "trust_remote_code" in str(error):
            raise LoadError(
                "This model brings its own code. To run it, pass --trust-remote-code."
            ) from error
        raise LoadError(
            f"Cannot use {options.folder / 'config.json'}: {one_line(error)}"
        ) from error
    heads = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
    if other := [name for name in config.architectures or () if not name.endswith(heads)]:
        raise refusal(f"it is a {other[0]}, not a causal language model")
    if config.is_encoder_decoder:
        raise refusal("it has an encoder")
    text = config.get_text_config(decoder=True)
    if getattr(text, "attention_chunk_size", None) or getattr(text, "attn_temperature_tuning", 0):
        raise refusal(
            f"its attention ({text.model_type}) works in chunks, or depends on a query's index"
        )
    if any(rope.get("rope_type") == "longrope" for rope in _ropes(text)):
        raise refusal(
            "its rope_type is longrope, which makes a token's rotation depend on its batch"
        )
    return config


def max_length(config: Any) -> int:
    text = config.get_text_config(decoder=True)
    stated = getattr(text, "max_position_embeddings", None) or UNSTATED_LENGTH
    # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
    stretched = [
        rope["factor"] * rope["original_max_position_embeddings"]
        for rope in _ropes(text)
        if rope.get("rope_type") == "yarn" and rope.get("factor")
    ]
    return int(max([stated, *stretched]))


def _ropes(config: Any) -> Iterator[dict[str, Any]]:
    """There is one set of parameters, or one for each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    yield parameters
    yield from (nested for nested in parameters.values() if isinstance(nested, dict))
