"""What /metrics reports."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scheduler.messages import Ready, Stats
from server.prompt.language import ModelText

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2, 3, 5, 7.5)]


class Metrics(Collector):
    def __init__(self, model: Ready, text: ModelText, stats: Callable[[], Stats]) -> None:
        self._model = model
        self._text = text
        self._stats = stats
        self.registry = CollectorRegistry()
        self.registry.register(self)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"reins_{name}", about, labels, registry=self.registry)

        def histogram(name: str, about: str) -> Histogram:
            return Histogram(
                f"reins_{name}_seconds", about, buckets=_SECONDS, registry=self.registry
            )

        self.requests = counter("requests", "Requests, by how they ended.", "outcome")
        self.refusals = counter("refusals", "Requests that were refused.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.tool_calls = counter("tool_calls", "Call frames, delivered or rejected.", "outcome")
        self.interventions = counter(
            "interventions", "What steering did or saw.", "kind", "enforced"
        )
        self.first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = histogram("time_between_tokens", "From one token to the next.")

    def collect(self) -> Iterator[Metric]:
        stats, model = self._stats(), self._model
        for name, about, value in (
            ("requests_waiting", "Sequences in the queue.", stats.waiting),
            ("requests_running", "Sequences in the batch.", sum(stats.running.values())),
            ("prefill_tokens", "Tokens of the prompts being computed.", stats.prefill_tokens),
            ("prefill_tokens_computed", "How many of those are done.", stats.prefill_computed),
            (
                "kv_cache_usage_ratio",
                "Share of KV pages in use.",
                stats.used_tokens / model.cache_tokens,
            ),
        ):
            yield GaugeMetricFamily(f"reins_{name}", about, value)
        for name, about, value in (
            (
                "preemptions",
                "Sequences sent back to the queue for want of pages.",
                stats.preemptions,
            ),
            ("loaded_tokens", "Tokens loaded from host memory or disk.", stats.loaded_tokens),
            ("draft_tokens", "Tokens drafted.", stats.drafted),
            (
                "draft_tokens_accepted",
                "Drafted tokens that were then sampled.",
                stats.drafts_accepted,
            ),
        ):
            yield CounterMetricFamily(f"reins_{name}", about, value)
        sizes = {
            "block_size": model.page_size,
            "num_gpu_blocks": model.cache_tokens // model.page_size,
        }
        yield _info("cache_config", "The KV pool's size.", sizes)
        serving = {
            "device": model.device,
            "dtype": model.dtype,
            "path": model.path,
            "graphs": str(model.graphs).lower(),
            "format": self._text.language.format.name,
            "thinks": self._text.thinks,
            "max_model_len": model.max_length,
            "context_cut_by_memory": str(model.max_length < model.uncut_length).lower(),
        }
        yield _info("model", "How the model is served.", serving)


def _info(name: str, about: str, labels: Mapping[str, object]) -> Metric:
    info = GaugeMetricFamily(f"reins_{name}_info", about, labels=list(labels))
    info.add_metric(list(map(str, labels.values())), 1)
    return info
