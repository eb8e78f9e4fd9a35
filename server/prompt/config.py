from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer


@dataclass(frozen=True)
class TextConfig:
    """What a checkpoint says about its text, whether it is a folder or a GGUF."""

    tokenizer: Tokenizer
    named_tokens: dict[str, Any]  # such as `bos_token`, for the template
    templates: list[str]  # the one for requests with tools comes first, if there are two
    ends: set[int]
    defaults: dict[str, Any]  # for `Sampling`
    # These added tokens end a reply too, unless the format writes them within one.
    likely_ends: set[str] = field(default_factory=set)
