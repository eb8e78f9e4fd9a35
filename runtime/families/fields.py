"""A config that knows which of its fields a family has understood."""

import re
from typing import Any

# These describe training, tokens, generation or the file itself, and never the forward pass.
_BOOKKEEPING = re.compile(
    r"^_|_token_(id|index)s?$|dropout|_pdrop$|init|^output_(attentions|hidden|router)|dtype$|loss"
    r"|jitter|version|unsloth|^transformers|^tokenizer|cache_implementation|checkpoint|flash|mtp"
    r"|^(architectures|auto_map|model_type|id2label|label2id|problem_type|return_dict|use_cache"
    r"|chunk_size_feed_forward|pretraining_tp|ep_size|num_logits_to_keep|is_llama_config|name"
    r"|max_(position_embeddings|sequence_length|length)|tie_word_embeddings"
    r"|(quantization|compression)_config"
    r"|seq_aux|temperature|top_p|do_sample|repetition_penalty|num_nextn_predict_layers"
    # transformers has moved these into rope_parameters or layer_types.
    r"|partial_rotary_factor|rope_theta|use_sliding_window|max_window_layers)$"
)


class Unsupported(Exception):
    """The tuned path cannot run this model exactly. The message says why."""


class NoFamily(Unsupported):
    """It is not one of our families at all."""


class Fields:
    def __init__(self, config: Any) -> None:
        self.config = config
        self._understood: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.ignore(name)
        return getattr(self.config, name)

    def get(self, name: str, default: Any = None) -> Any:
        """For a field that transformers' own class may lack."""
        value = getattr(self, name, None)
        return default if value is None else value

    def expect(self, **values: Any) -> None:
        """These fields, if they are stated, must have the only values that we implement."""
        for name, value in values.items():
            if (stated := self.get(name, value)) != value:
                raise Unsupported(f"its {name} is {stated!r}")

    def ignore(self, *names: str) -> None:
        """For fields that repeat others, or that only choose between equivalent kernels."""
        self._understood.update(self.config.attribute_map.get(name, name) for name in names)

    def check_understood(self) -> None:
        """Any other field must have its class's default. One without a default must be off."""
        for name, value in self.config.to_dict().items():
            if name in self._understood or _BOOKKEEPING.search(name):
                continue
            if name == "layer_types" and set(value or ()) <= {"full_attention"}:
                continue
            default = getattr(type(self.config), name, None)
            if isinstance(default, tuple):
                default = list(default)
            if value != default and (value or default):
                raise Unsupported(f"its config has {name}, which Reins does not know")
