"""`reins check`: says whether and how a model would run here, without reading its weights."""

import json
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from server.cli import flags
from server.cli.common import fail, keep_torch_out

if TYPE_CHECKING:
    from scheduler.messages import Report
    from server.download import Checkpoint


def check(
    model: flags.Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    revision: flags.Revision = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    max_model_len: flags.MaxModelLen = None,
    kv_cache_memory: flags.KvCacheMemory = None,
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    quantize: flags.Quantize = None,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Say whether and how a model would run here, without downloading its weights."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The hub reads it on import.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not trust_remote_code:
        keep_torch_out()
    import asyncio

    from scheduler.client import EngineClient, EngineError
    from scheduler.messages import Check, ModelOptions
    from server.download import locate
    from server.errors import StartError

    try:
        with EngineClient() as engine:
            checkpoint = locate(model, revision, trust_remote_code)
            options = ModelOptions(
                checkpoint.folder,
                device,
                dtype,
                max_model_len,
                kv_cache_memory,
                quantize=quantize,
                remote_code=trust_remote_code,
                gguf=checkpoint.gguf,
                kv_cache_dtype=kv_cache_dtype,
            )
            engine.begin(Check(options))
            tool_format, text_problem = _check_text(checkpoint, trust_remote_code)
            report = asyncio.run(engine.report())
    except (StartError, EngineError) as error:
        fail(error)
    report = report._replace(problem=report.problem or text_problem)
    fields: dict[str, Any] = {"runs": not report.problem, "tool_format": tool_format}
    print(
        json.dumps(fields | report._asdict()) if as_json else _describe(model, report, tool_format)
    )
    raise typer.Exit(1 if report.problem else 0)


def _check_text(checkpoint: "Checkpoint", remote_code: bool) -> tuple[str | None, str | None]:
    """Its format for tool calls, or why its text cannot be read. A bare config has neither."""
    from server.errors import StartError
    from server.prompt.language import read_text

    patterns = "tokenizer*", "tekken.json"
    if not checkpoint.gguf and not any(any(checkpoint.folder.glob(each)) for each in patterns):
        return None, None
    try:
        text = read_text(checkpoint.folder, None, None, remote_code, checkpoint.metadata)
    except StartError as error:
        return None, str(error)
    return text.language.format.name if text.has_template else None, None


def _describe(model: str, report: "Report", tool_format: str | None) -> str:
    from scheduler.messages import describe_size

    path = "tuned"
    if not report.tuned:
        path = f"stock, because {report.why_not_tuned}; only loading it shows that it runs"
    weights = f"{describe_size(report.weight_bytes)}, {report.format}"
    if report.quantize:
        weights += f", with --quantize {report.quantize}"
    cache = f"{report.kv_cache_dtype}, {describe_size(report.token_bytes)} for each token"
    if report.window_bytes:
        windows = describe_size(report.window_bytes)
        cache += f" of {report.sized_for:,}, with the {windows} that sliding windows take"
    if report.state_bytes:
        cache += f", and {describe_size(report.state_bytes)} of state for each sequence"
    lines = {
        "path": path,
        "device": f"{report.device}, {report.dtype}, with {describe_size(report.free_bytes)} free",
        "weights": weights,
        "cache": cache,
        "context": f"{report.context:,} tokens, of the model's {report.model_context:,}",
        "tools": tool_format or "not known without a tokenizer and a chat template",
    }
    verdict = f"would not run here. {report.problem}" if report.problem else "would run here."
    return "\n".join([f"{model} {verdict}", *(f"  {name:9}{text}" for name, text in lines.items())])
