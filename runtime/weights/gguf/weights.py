"""A GGUF model's tensors, with the names and shapes that its source checkpoint gave them."""

import math
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from gguf import LlamaFileType
from torch import Tensor

from runtime.errors import LoadError, refusal
from runtime.weights.gguf.config import config_from, read_divisors
from runtime.weights.gguf.files import Files
from runtime.weights.gguf.header import Header
from runtime.weights.gguf.metadata import damaged
from runtime.weights.gguf.names import gguf_name
from runtime.weights.gguf.pieces import Pieces
from runtime.weights.gguf.restore import restore
from runtime.weights.gguf.rope import DIVISORS, has_divisors
from runtime.weights.lazy import Lazy, Run
from runtime.weights.packed import Layout, Packed
from runtime.weights.source import Fetch, Progress, Shape, Weights, no_fetch

# A tensor is read in many chunks, in turn with those that it is fused with. Its order of rows is
# too slow to compute for each chunk, and too large to keep for every layer's experts.
CACHED_TENSORS = 16

_PARTS = re.compile(
    r"(?P<prefix>blk\.(?P<layer>\d{1,9})\.|)(?P<stem>.*?)(?P<suffix>\.[a-z_]+|)", re.S
)
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")


class GgufWeights(Weights):
    def __init__(
        self,
        header: Header,
        folder: Path,
        progress: Progress = lambda _: None,
        fetch: Fetch = no_fetch,
    ) -> None:
        self.format = f"GGUF {_file_type(header)}"
        self._config = config_from(header, folder)
        self._blocks = header.metadata[f"{header.metadata['general.architecture']}.block_count"]
        self._files = Files(header, folder, progress)
        self._progress = progress
        self._fetch = fetch
        self._tensor = lru_cache(CACHED_TENSORS)(self._describe)
        self._knows_rope = read_divisors(self._files) is not None

    def read(
        self, name: str, shape: Shape, axes: int, transposed: bool, rows: Tensor
    ) -> Tensor | Packed:
        # The converter has already turned the matrices that checkpoints store transposed.
        values = self._tensor(name, shape).read(rows)
        return values.view(-1, *shape[axes:]) if isinstance(values, Tensor) else values

    def layout(self, name: str, shape: Shape) -> Layout | None:
        return self._tensor(name, shape).layout

    def runs(self, name: str, shape: Shape, rows: int) -> list[Run]:
        return self._tensor(name, shape).runs

    def shape(self, name: str) -> Shape | None:
        stored = gguf_name(name, self._config.model_type) or ""
        if stored in self._files:
            return self._files.info(stored).shape
        if (half := stored.replace("gate_up_exps", "up_exps")) in self._files:
            *experts, outputs, inputs = self._files.info(half).shape
            return *experts, 2 * outputs, inputs
        return None

    def download(self) -> None:
        self._files.download(self._fetch)
        divisors = read_divisors(self._files)
        if divisors is None or has_divisors(self._config, divisors):
            return
        if self._knows_rope:
            raise refusal(f"its {DIVISORS} is not of the kind that Llama 3 or Gemma 4 has")
        raise LoadError(
            "This model has an unusual rope, which could not be read before the download. "
            "Start Reins again."
        )

    def finish(self) -> list[str]:
        self._tensor.cache_clear()
        self._progress(1)
        return [name for name in self._files.unread() if not self._is_unused(name)]

    def _describe(self, name: str, shape: Shape) -> Lazy:
        stored = gguf_name(name, self._config.model_type)
        if not stored:
            raise damaged(f"it has no tensor for {name}")
        if stored == "output.weight" and self._config.tie_word_embeddings:
            stored = "token_embd.weight"
        prefix, stem, suffix = _parts(stored).group("prefix", "stem", "suffix")
        row_shape = shape[-1:] if len(shape) > 1 and suffix == ".weight" else ()
        tensor = Pieces(self._files, self._config, prefix, suffix, row_shape).tensor(stem)
        if math.prod(tensor.shape) != math.prod(shape):
            raise damaged(
                f"its tensor {stored} is {list(tensor.shape)}, but its metadata gives {list(shape)}"
            )
        return restore(tensor, stem, self._config)

    def _is_unused(self, name: str) -> bool:
        parts, layers = _parts(name), self._config.num_hidden_layers
        layer, stem = int(parts["layer"] or 0), parts["stem"]
        if layer >= layers:
            return layer < self._blocks  # Those that the file counts are a draft head's.
        if parts["suffix"] in _ACTIVATION_SCALES:
            return True
        if stem in ("attn_k_b", "attn_v_b"):  # Some files have these and the whole as well.
            return f"{parts['prefix']}attn_kv_b.weight" in self._files
        borrows_keys = layer >= layers - getattr(self._config, "num_kv_shared_layers", 0)
        return borrows_keys and stem in ("attn_k", "attn_k_norm", "attn_v")


def _parts(name: str) -> re.Match[str]:
    parts = _PARTS.fullmatch(name)
    assert parts  # Every part is optional.
    return parts


def _file_type(header: Header) -> str:
    """The recipe that the file names, or else the type of most of its weights."""
    for recipe in LlamaFileType:
        if recipe == header.metadata.get("general.file_type") and recipe != LlamaFileType.GUESSED:
            return recipe.name.partition("_")[2]
    elements: Counter[str] = Counter()
    for info in header.tensors.values():
        elements[info.type.name] += math.prod(info.shape)
    return max(elements, key=elements.__getitem__, default="")
