"""Runs a stock model on a flat batch. Only its recurrent mixers see one sequence at a time."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from runtime.batch import Span, flatten
from runtime.config import max_length
from runtime.errors import LoadError, one_line, refusal
from runtime.formulas import attention
from runtime.geometry import Geometry, Heads, Routing
from runtime.int8_cache import LARGEST_CODE
from runtime.network import SAMPLE_ROWS, Network
from runtime.operations import Operations, Precision
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.stock import attention as hook
from runtime.stock.linears import replace_experts, replace_linears
from runtime.stock.loading import load_stock
from runtime.stock.norms import replace_norms
from runtime.weights.lazy import Lazy, in_memory
from runtime.weights.rounding import LAYOUTS, rounded
from runtime.weights.source import Fetch

MIXERS = ("ShortConv", "ShortConvolution", "GatedDeltaNet", "Mamba2Mixer", "InklingAttention")
CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")
PROBE_TOKENS = 24
NOISE_MARGIN = 3


class StockNetwork(Network):
    def __init__(
        self,
        config: Any,
        options: ModelOptions,
        dtype: torch.dtype,
        device: torch.device,
        fetch: Fetch,
    ):
        self._model = load_stock(config, options, dtype, device, fetch)
        self._config = self._model.config.get_text_config(decoder=True)
        self._device = device
        # While a batch runs, this has each sequence's rows and state slot.
        self._parts: list[tuple[slice, int]] = []
        self._states: dict[int, Any] = {}  # transformers' own caches, by slot
        self._recurrent = False
        self._probe = torch.arange(3, 3 + PROBE_TOKENS, device=device) % self._config.vocab_size
        survey, int8_cache = hook.Survey(max_length(config)), options.kv_cache_dtype == "int8"
        try:
            self._expected = self._unbatched()
            self._noise = self._rounding_noise(1 / LARGEST_CODE if int8_cache else 0)
            self._model.set_attn_implementation(hook.NAME)
            hook.current.set(survey)
            self._model(self._probe[None, :2], use_cache=False, logits_to_keep=self._probe[:0])
        except LoadError:
            raise
        except Exception as error:
            raise refusal(f"it does not run on our attention ({one_line(error)})") from error
        if not survey.layers:
            raise refusal("it does not use transformers' attention interface")
        self.geometry = Geometry(tuple(survey.layers), routing=_routing(self._model, self._config))
        self._sinks = survey.sinks
        self.vocab_size = self._expected.shape[1]
        self.head_parameters = self._model.get_input_embeddings().weight.numel()
        self.row_parameters = _active_parameters(self._model, self._config) - self.head_parameters
        self.paged = not survey.biased
        for mixer in self._model.modules():
            if type(mixer).__name__.endswith(MIXERS):
                mixer.forward = partial(self._by_sequence, mixer.forward, _cache_keyword(mixer))
                self._recurrent = True
        if not self.paged and not self._recurrent:
            raise refusal("its attention adds a bias by position")
        if not self.paged and int8_cache:
            raise LoadError("This model keeps a KV cache of its own. Leave out --kv-cache-dtype.")

    def packed_samples(self, precision: Precision) -> list[Lazy]:
        rows = in_memory(self._model.get_input_embeddings().weight[-SAMPLE_ROWS:])
        return [rounded(rows, layout) for layout in LAYOUTS.get(precision.rounding or "", ())]

    def weight_bytes(self, precision: Precision) -> int:
        return 0  # transformers has loaded them

    def slot_bytes(self, ops: Operations) -> int:
        """It is known once `load` has run a sequence."""
        layers = getattr(self._states.get(0), "layers", ())
        held = [value for layer in layers for value in vars(layer).values()]
        held += [item for value in held if isinstance(value, dict) for item in value.values()]
        return sum(value.nbytes for value in held if isinstance(value, Tensor))

    def copy_state(self, source: int, target: int) -> None:
        self._states[target] = copy.deepcopy(self._states[source])

    def load(self, ops: Operations) -> None:
        self._ops = ops
        pairs = zip(self.geometry.attention, self._sinks, strict=True)
        self._attention = [hook.PagedAttention(ops, heads, sinks) for heads, sinks in pairs]
        if ops.device.type == "cpu" or ops.precision.rounding:
            replace_linears(self._model, ops)
        if ops.device.type == "cuda":
            replace_norms(self._model, ops, getattr(self._config, "rms_norm_eps", 0.0))
        replace_experts(self._model, ops)
        ops.allocate_cache(2 * (1 + ops.layout.sliding.pages))
        try:
            # Rounding was asked for, so it must not count as a disagreement.
            if ops.precision.rounding:
                self._model.set_attn_implementation("eager")
                self._expected = self._unbatched()
                self._model.set_attn_implementation(hook.NAME)
            error = self._error(self._batched())
        except Exception as raised:
            raise refusal(f"it does not run on a flat batch ({one_line(raised)})") from raised
        exact = ops.precision.cache_dtype == torch.float32 and not ops.precision.rounding
        if not error < (1e-3 if exact else max(5e-2, min(NOISE_MARGIN * self._noise, 0.25))):
            raise refusal(f"batched and chunked, its logits are {error:.1%} off transformers' own")

    def runner(self) -> Callable[[Sequence[Span]], Tensor]:
        ops = self._ops
        if self._recurrent or not isinstance(ops, TorchOperations):
            return self._forward
        # Here a pass is a function of the batch's tensors alone, so a GPU can replay it.
        run = ops.runner(
            lambda: self._logits(ops.rows.tokens, ops.rows.positions, ops.rows.outputs)
        )
        return lambda spans: run(flatten(spans))

    def _unbatched(self) -> Tensor:
        logits: Tensor = self._model(self._probe[None], use_cache=False).logits[0]
        return logits.float()

    def _rounding_noise(self, least: float) -> float:
        """How far the logits move if the embeddings are rounded another way, by at least this
        share. Deep models, and those that choose experts, move more than others.
        """

        def nudge(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
            signs = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).sign()
            return output + output * signs.to(output) * max(torch.finfo(output.dtype).eps, least)

        with self._model.get_input_embeddings().register_forward_hook(nudge):
            return self._error(self._unbatched())

    def _error(self, logits: Tensor) -> float:
        errors = (logits - self._expected).norm(dim=1) / self._expected.norm(dim=1)
        return float(errors.median())  # in half precision, a few rows may take other experts

    def _batched(self) -> Tensor:
        """In chunks of three, each after a chunk of another sequence."""
        tokens, sliding, rows = self._probe.tolist(), self._ops.layout.sliding, []
        for start in range(0, PROBE_TOKENS, 3):
            neighbour = Span(tokens[::-1][start : start + 3], start, [0], 0, state=0)
            own = Span(tokens[start : start + 3], start, [1], 3, state=1)
            rows.append(self._forward([sliding.spread(neighbour), sliding.spread(own)]))
        return torch.cat(rows)

    def _forward(self, spans: Sequence[Span]) -> Tensor:
        batch = flatten(spans)
        self._ops.begin(batch)
        self._parts = [(rows, spans[index].state) for index, rows in batch.rows_by_span()]
        for span in spans:
            if self._recurrent and not span.start:
                self._states[span.state] = DynamicCache(config=self._config)
        arrays = batch.tokens, batch.positions, batch.outputs
        return self._logits(*(torch.from_numpy(array).to(self._device) for array in arrays)).float()

    def _logits(self, tokens: Tensor, positions: Tensor, outputs: Tensor) -> Tensor:
        layers = iter(self._attention)
        hook.current.set(lambda q, k, v, _: next(layers)(q, k, v))
        result = self._model(
            tokens[None].long(),
            position_ids=positions[None].long(),
            use_cache=False,
            logits_to_keep=outputs.long(),
        )
        logits: Tensor = result.logits[0]
        return logits

    def _by_sequence(
        self, forward: Callable[..., Any], keyword: str, *given: Any, **named: Any
    ) -> Any:
        if not self._parts:  # No batch is running, or an outer mixer has taken one sequence.
            return forward(*given, **named)
        hidden = given[0] if given else named["hidden_states"]
        parts, self._parts, results = self._parts, [], []
        masks = {name: None for name in named if name.endswith("mask")}
        restore = hook.current.set(self._unpaged)
        try:
            for rows, slot in parts:
                results.append(forward(hidden[:, rows], **masks, **{keyword: self._states[slot]}))
        finally:
            self._parts = parts
            hook.current.reset(restore)
        if isinstance(results[0], tuple):
            return torch.cat([result[0] for result in results], dim=1), None
        return torch.cat(results, dim=1)

    def _unpaged(
        self, queries: Tensor, keys: Tensor, values: Tensor, asked: dict[str, Any]
    ) -> Tensor:
        """Within a mixer, transformers' own cache supplies the earlier keys and values."""
        _, kv_heads, size = keys.shape
        heads = Heads(
            queries.shape[1], kv_heads, size, size, asked["scaling"], window=asked["sliding_window"]
        )
        return attention(queries, keys, values, heads, bias=asked["position_bias"][0])


def _cache_keyword(mixer: Any) -> str:
    return next(
        name for name in inspect.signature(mixer.forward).parameters if name in CACHE_KEYWORDS
    )


def _routing(model: Any, config: Any) -> Routing | None:
    stacks = (p for name, p in model.named_parameters() if p.dim() == 3 and "experts" in name)
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    return next((Routing(len(stack), chosen) for stack in stacks), None)


def _active_parameters(model: Any, config: Any) -> int:
    """Roughly: a token passes through only some of the experts, which are stacked in 3-D."""
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    stacked = {name: p.dim() == 3 and "experts" in name for name, p in model.named_parameters()}
    return sum(
        p[0].numel() * chosen if stacked[n] else p.numel() for n, p in model.named_parameters()
    )
