from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Importing the `gguf` package would slow every start.
    from runtime.weights.gguf.header import Header


@dataclass(frozen=True)
class ModelOptions:
    """What to load and where. None and "auto" leave the choice to the runtime."""

    folder: Path
    device: str = "auto"
    dtype: str = "auto"
    max_model_len: int | None = None
    kv_cache_memory: int | None = None  # bytes
    threads: int | None = None
    quantize: str | None = None  # "int8" or "int4"
    remote_code: bool = False
    random_weights: bool = False
    gguf: "Header | None" = None  # If it is set, it stands for config.json and names the weights.
    kv_cache_dtype: str = "auto"  # or "int8"
