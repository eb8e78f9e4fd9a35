"""`reins serve`: its flags."""

import logging
import os
import re
import resource
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from server.cli.common import FormatName, fail, keep_torch_out


def _flag(name: str, help: str, **more: Any) -> Any:
    return typer.Option(envvar=f"REINS_{name}", help=help, **more)


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(?i)\s*(\d+\.?\d*)\s*(?:([kmgt])i?)?b?\s*", text)) or not float(
        found[1]
    ):
        raise typer.BadParameter("give a size such as 512M or 4GiB")
    return int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))


def _tokens(text: str) -> int:
    """32k is 32,768, as in the names of models."""
    found = re.fullmatch(r"(?i)\s*(\d[\d_,]*\.?\d*)\s*([km]?)\s*", text)
    unit = 1024 ** " km".index(found[2].lower() or " ") if found else 0
    if not found or (count := int(float(re.sub("[_,]", "", found[1])) * unit)) < 2:
        raise typer.BadParameter("give two tokens or more, such as 4096 or 32k")
    return count


def serve(
    model: Annotated[
        str,
        typer.Argument(
            envvar="REINS_MODEL",
            help="A hub id, a folder or a GGUF file. OWNER/REPO:Q4_K_M names one GGUF variant.",
        ),
    ],
    revision: Annotated[
        str | None, _flag("REVISION", "A hub model's branch, tag or commit.")
    ] = None,
    host: Annotated[
        str, _flag("HOST", "Beyond loopback, needs --api-key or --allow-no-api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, _flag("PORT", "0 takes any free port.", min=0, max=65535)] = 8000,
    device: Annotated[str, _flag("DEVICE", "auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        _flag("DTYPE", "auto is the checkpoint's."),
    ] = "auto",
    max_model_len: Annotated[
        int | None,
        _flag(
            "MAX_MODEL_LEN", "Tokens of prompt and reply, such as 32k.", parser=_tokens, metavar="N"
        ),
    ] = None,
    kv_cache_memory: Annotated[
        int | None,
        _flag(
            "KV_CACHE_MEMORY", "Such as 4G; else from free memory.", parser=_size, metavar="SIZE"
        ),
    ] = None,
    quantize: Annotated[
        Literal["int8", "int4"] | None, _flag("QUANTIZE", "Round the weights as they load.")
    ] = None,
    random_weights: Annotated[
        bool, _flag("RANDOM_WEIGHTS", "Read only the config, for timing.")
    ] = False,
    threads: Annotated[
        int | None, _flag("THREADS", "For the CPU kernels; else one a core.", min=1)
    ] = None,
    drafts: Annotated[
        bool, _flag("DRAFTS", "Compute likely tokens ahead. Replies are the same.")
    ] = True,
    format: Annotated[
        FormatName | None, _flag("FORMAT", "Else derived from the template.", metavar="ID")
    ] = None,
    chat_template: Annotated[
        Path | None, _flag("CHAT_TEMPLATE", "A Jinja file to use in place of the model's.")
    ] = None,
    trust_remote_code: Annotated[
        bool, _flag("TRUST_REMOTE_CODE", "Run the checkpoint's own Python.")
    ] = False,
    served_model_name: Annotated[
        str | None, _flag("SERVED_MODEL_NAME", "The name in /v1/models.")
    ] = None,
    steering: Annotated[
        Literal["off", "observe", "enforce"], _flag("STEERING", "A request may choose otherwise.")
    ] = "enforce",
    loop_bias: Annotated[
        float, _flag("LOOP_BIAS", "Taken from an opener's logit in a tool loop.", min=0, max=100)
    ] = 12.0,
    api_key: Annotated[
        list[str] | None, _flag("API_KEY", "Repeat it, or use commas, for several.")
    ] = None,
    allow_no_api_key: Annotated[
        bool, _flag("ALLOW_NO_API_KEY", "Listen beyond loopback with no key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None, _flag("ALLOW_ORIGIN", "A web origin that may call, or *.")
    ] = None,
    max_queue: Annotated[
        int, _flag("MAX_QUEUE", "Waiting sequences of one key; more get a 429.", min=1)
    ] = 512,
    keep_alive: Annotated[
        float, _flag("KEEP_ALIVE", "Seconds between a silent stream's empty events.", min=0.01)
    ] = 10,
    grace_period: Annotated[
        float, _flag("GRACE_PERIOD", "Seconds to finish requests after SIGTERM.", min=0)
    ] = 25,
    stall_timeout: Annotated[
        float, _flag("STALL_TIMEOUT", "Seconds before a silent engine counts as dead.", min=1)
    ] = 60,
    log_format: Annotated[
        Literal["text", "json"], _flag("LOG_FORMAT", "Of every line on standard error.")
    ] = "text",
) -> None:
    """Serve a model."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The hub reads it on import.
    import asyncio

    from scheduler.client import EngineClient, EngineError
    from scheduler.logs import configure_logs
    from scheduler.messages import Load, Mode, ModelOptions
    from server.download import locate
    from server.errors import StartError
    from server.listener import bind, is_loopback
    from server.loading import answering
    from server.settings import Settings

    keys = _split(api_key)
    origins = tuple(origin.rstrip("/") for origin in _split(allow_origin))
    settings = Settings(
        (),  # The names come from the checkpoint.
        keys,
        origins,
        is_loopback(host),
        Mode(steering),
        loop_bias,
        max_queue,
        grace_period,
        keep_alive,
        json_logs=log_format == "json",
    )
    _prepare_process(trust_remote_code, settings.json_logs)
    try:
        if api_key and not keys:
            raise StartError("--api-key is empty. Give a key, or leave the flag out.")
        if not (keys or allow_no_api_key or is_loopback(host)):
            raise StartError(
                f"Anyone who reaches {host} could use this. Pass --api-key or --allow-no-api-key."
            )
        with ExitStack() as loading:
            listener = bind(host, port)
            loading.enter_context(answering(listener))
            checkpoint = locate(model, revision, trust_remote_code)
            names = (served_model_name,) if served_model_name else checkpoint.names
            settings = replace(settings, names=names)
            options = ModelOptions(
                checkpoint.folder,
                device,
                dtype,
                max_model_len,
                kv_cache_memory,
                threads,
                quantize,
                trust_remote_code,
                random_weights,
                checkpoint.gguf,
            )
            with EngineClient(Load(options, drafts, settings.json_logs), stall_timeout) as engine:
                # Imported only now, while the engine is importing torch on another core.
                from server.launch import run
                from server.prompt.language import read_text

                configure_logs(settings.json_logs)
                text = read_text(
                    checkpoint.folder, format, chat_template, trust_remote_code, checkpoint.metadata
                )
                life = run(engine, checkpoint, text, listener, settings, on_ready=loading.close)
                raise typer.Exit(asyncio.run(life))
    except (StartError, EngineError) as error:
        if settings.json_logs:
            logging.getLogger("reins").error("%s", error)
            raise typer.Exit(1) from error
        fail(error)


def _split(values: list[str] | None) -> tuple[str, ...]:
    return tuple(
        part.strip() for value in values or () for part in value.split(",") if part.strip()
    )


def _prepare_process(remote_code: bool, json_logs: bool) -> None:
    from huggingface_hub.utils import disable_progress_bars

    from scheduler.logs import configure_logs

    configure_logs(json_logs)
    if json_logs:
        disable_progress_bars()
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: sys.exit(0))
    # Each connection is a file, and the usual soft limit is 1,024 of them, or 256 on macOS.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not remote_code:
        keep_torch_out()
