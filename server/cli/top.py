"""`reins top`: a live view of /metrics."""

import time
from collections import Counter, deque
from contextlib import suppress
from typing import Annotated, Any

import typer

from server.cli.common import DEFAULT_URL, ApiKey, Url, fail, fetch

WINDOW_SECONDS = 10
STARTED = ("generated_tokens_created",)  # when the server made that counter
Samples = Counter[tuple[str, ...]]  # by name, without "reins_", and label values


def top(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = "",
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between readings.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one view and leave.")] = False,
) -> None:
    """Watch a server's load, speed and steering."""
    from http.client import HTTPException

    from rich.live import Live
    from rich.text import Text

    readings: deque[tuple[float, Samples]] = deque(maxlen=int(WINDOW_SECONDS / interval) + 2)
    pause = 0.0
    with suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        while not (once and len(readings) > 1):
            time.sleep(pause)
            try:
                now, new = _read(url, api_key)
            except (OSError, HTTPException) as error:
                # If nothing answers at first, the address is probably wrong.
                if once or not (pause or "is loading" in str(error)):
                    fail(error)
                pause = interval
                live.update(Text(f"Waiting for the server. {error}"), refresh=True)
                continue
            pause = interval
            if readings and readings[-1][1][STARTED] != new[STARTED]:  # It has restarted.
                readings.clear()
            readings.append((now, new))
            then, old = readings[0]
            live.update(_view(url, new, new - old, max(now - then, interval)), refresh=True)


def _read(url: str, api_key: str) -> tuple[float, Samples]:
    from prometheus_client.parser import text_string_to_metric_families

    with fetch(url, "/metrics", api_key) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples: Any = {
        (
            sample.name.removeprefix("reins_"),
            *(sample.labels[k] for k in sorted(sample.labels)),
        ): sample.value
        for family in families
        for sample in family.samples
    }
    return time.monotonic(), Counter(samples)


def _view(url: str, total: Samples, recent: Samples, seconds: float) -> Any:
    from rich.table import Table
    from rich.text import Text

    table = Table(
        "", f"last {seconds:.0f} s", "since start", title=Text(f"Reins at {url}"), box=None
    )
    table.add_row(
        "running / waiting", f"{total['requests_running',]:.0f} / {total['requests_waiting',]:.0f}"
    )
    used = total["kv_cache_usage_ratio",]
    table.add_row("KV cache in use", _bar(used))
    if prompts := total["prefill_tokens",]:
        done = total["prefill_tokens_computed",]
        table.add_row("prefill", _bar(done / prompts), f"{done:,.0f} of {prompts:,.0f} tokens")
    for label, name in (
        ("tokens generated", "generated_tokens"),
        ("prompt tokens", "prompt_tokens"),
    ):
        rate, count = recent[f"{name}_total",] / seconds, total[f"{name}_total",]
        table.add_row(label, f"{rate:,.0f}/s", f"{count:,.0f}")
    for label, part, whole in (
        ("prefix cache hits", "cached_tokens_total", "prompt_tokens_total"),
        ("drafts accepted", "draft_tokens_accepted_total", "draft_tokens_total"),
    ):
        table.add_row(
            label, *(f"{s[part,] / s[whole,]:.0%}" if s[whole,] else "-" for s in (recent, total))
        )
    for label, name in (
        ("first token", "time_to_first_token"),
        ("between tokens", "time_between_tokens"),
    ):
        table.add_row(label, *(_latency(samples, f"{name}_seconds") for samples in (recent, total)))
    for key in sorted(total):
        if key[0] in (
            "requests_total",
            "refusals_total",
            "tool_calls_total",
            "interventions_total",
            "preemptions_total",
        ):
            label = ": ".join([key[0].removesuffix("_total").replace("_", " "), *key[1:][-1:]])
            label += " (observed)" * (key[1:2] == ("false",))
            table.add_row(Text(label), f"{recent[key]:,.0f}", f"{total[key]:,.0f}")
    return table


def _bar(share: float) -> str:
    return f"{'█' * round(20 * share):░<20} {share:.0%}"


def _latency(samples: Samples, name: str) -> str:
    if not (count := samples[f"{name}_count",]):
        return "-"
    slow = min(
        float(key[1])
        for key, n in samples.items()
        if key[0] == f"{name}_bucket" and n >= 0.95 * count
    )
    return f"mean {1000 * samples[f'{name}_sum',] / count:,.0f} ms, p95 ≤ {1000 * slow:,.0f}"
