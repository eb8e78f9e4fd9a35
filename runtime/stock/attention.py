"""The attention function that we register with transformers, and how it learns a model's layers."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from runtime.errors import refusal
from runtime.formulas import attention
from runtime.geometry import Heads
from runtime.operations import Operations, Rows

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
        self.sinks: list[Tensor | None] = []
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
        padded = max(size, values.shape[2]) + max(size, values.shape[2]) % 2
        heads = Heads(
            queries=queries.shape[1],
            kv=keys.shape[1],
            size=padded,
            value_size=padded,
            scale=asked.get("scaling") or size**-0.5,
            window=self._window(asked["mask"], queries.device),
            softcap=asked.get("softcap") or 0.0,
            sinks=sinks is not None,
        )
        self.layers.append(heads)
        self.sinks.append(sinks)
        self.biased |= "position_bias" in given
        return attention(queries, keys, values, heads, sinks)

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


class PagedAttention:
    def __init__(self, ops: Operations, heads: Heads, sinks: Tensor | None) -> None:
        self._ops = ops
        self._heads = heads
        self._sinks = None if sinks is None else ops.vector(sinks)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        mixed = self._ops.at_once(self._attend, *map(self._padded, (queries, keys, values)))
        return mixed.unflatten(1, (-1, self._heads.size))[..., : values.shape[2]].to(queries.dtype)

    def _padded(self, x: Tensor) -> Tensor:
        """Zeros pad keys and values to one width, and change no score."""
        if missing := self._heads.size - x.shape[2]:
            x = functional.pad(x, (0, missing))
        return x.to(self._ops.dtype).flatten(1)

    def _attend(self, queries: Rows, keys: Rows, values: Rows) -> Rows:
        rotated = self._ops.rotate_and_store(self._heads, queries, keys, values)
        return self._ops.attend(self._heads, rotated, self._sinks)
