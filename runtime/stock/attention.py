"""The attention function that we register with transformers, and how it learns a model's layers."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from runtime.errors import refusal
from runtime.operations import Heads, Operations
from runtime.reference import attention

NAME = "reins"
# Takes queries, keys and values as [tokens, heads, size], and the rest of transformers' keywords.
Attend = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
current: ContextVar[Attend] = ContextVar("attend")

_UNDERSTOOD = {"mask", "scaling", "sliding_window", "softcap", "s_aux", "position_bias"}
_IRRELEVANT = {
    "dropout",
    "position_ids",
    "cache_position",
    "use_cache",
    "position_embeddings",
    "is_causal",
}


def _hook(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any
) -> Any:
    tensors = (x[0].transpose(0, 1) for x in (query, key, value))
    return current.get()(*tensors, more | {"mask": attention_mask})[None], None  # type: ignore[call-arg, arg-type]


AttentionInterface.register(NAME, _hook)
# In place of a mask we take the rule that would fill it, since that is where windows are defined.
AttentionMaskInterface.register(NAME, lambda mask_function, **_: mask_function)


class Survey:
    """Stands in for attention during one small pass, and notes what each layer asks of it."""

    def __init__(self, longest: int) -> None:
        self.layers: list[Heads] = []
        self.biased = False  # some layer adds a term of its own to each score
        self._longest = longest

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, asked: dict[str, Any]
    ) -> Tensor:
        given = {name for name, value in asked.items() if value is not None and value is not False}
        if unknown := given - _UNDERSTOOD - _IRRELEVANT:
            raise refusal(f"its attention takes `{min(unknown)}`, which ours does not know")
        size = queries.shape[2]
        sinks = asked.get("s_aux")
        heads = Heads(
            queries.shape[1],
            keys.shape[1],
            max(size, values.shape[2]) + max(size, values.shape[2]) % 2,
            asked.get("scaling") or size**-0.5,
            self._window(asked["mask"], queries.device),
            asked.get("softcap") or 0.0,
            None if sinks is None else sinks.detach().float(),
        )
        self.layers.append(heads)
        self.biased |= "position_bias" in given
        return attention(queries, keys, values, heads)

    def _window(self, rule: Any, device: torch.device) -> int | None:
        """Every query must see itself and an unbroken run of tokens before it, equally long."""
        if not callable(rule):
            raise refusal("it builds attention masks in a way of its own")
        keys, zero = torch.arange(self._longest + 1, device=device), torch.tensor(0, device=device)
        window = int(rule(zero, zero, keys[-1], keys).sum())
        for query in (0, self._longest // 3, self._longest - 1, self._longest):
            expected = (keys <= query) & (keys > query - window)
            if not torch.equal(rule(zero, zero, keys[query], keys), expected):
                raise refusal("its attention is neither causal nor a sliding window")
        return window if window <= self._longest else None


def paged(ops: Operations, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Zeros pad keys and values to one width, and change no score."""
    size = ops.geometry.layers[layer].size
    parts = (
        x if x.shape[2] == size else functional.pad(x, (0, size - x.shape[2]))
        for x in (queries, keys, values)
    )
    qkv = torch.cat([part.to(ops.dtype) for part in parts], dim=1).flatten(1)
    mixed = ops.at_once(
        lambda x: ops.attend(ops.rotate_and_store(x, layer, None), layer), qkv, product=False
    )
    return mixed.unflatten(1, (-1, size))[..., : values.shape[2]].to(queries.dtype)
