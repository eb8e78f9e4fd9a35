"""`reins serve`: its flags."""

import logging
import os
import resource
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from server.cli import flags
from server.cli.common import FormatName, fail, keep_torch_out
from server.cli.flags import flag

CACHE_DIR_SIZE = 32 << 30


def serve(
    model: flags.Model,
    revision: flags.Revision = None,
    host: Annotated[
        str, flag("HOST", "Beyond loopback, needs --api-key or --allow-no-api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, flag("PORT", "0 takes any free port.", min=0, max=65535)] = 8000,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    max_model_len: flags.MaxModelLen = None,
    kv_cache_memory: flags.KvCacheMemory = None,
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    host_cache_memory: Annotated[
        int | None,
        flag(
            "HOST_CACHE_MEMORY",
            "For prefixes evicted from a GPU; else a quarter of what is free. 0 turns it off.",
            parser=flags.size_or_zero,
            metavar="SIZE",
        ),
    ] = None,
    cache_dir: Annotated[
        Path | None,
        flag("CACHE_DIR", "Keep prefixes here, across restarts. They hold users' text."),
    ] = None,
    cache_dir_size: Annotated[
        int | None,
        flag("CACHE_DIR_SIZE", "Such as 100G; else 32G.", parser=flags.size, metavar="SIZE"),
    ] = None,
    quantize: flags.Quantize = None,
    random_weights: Annotated[
        bool, flag("RANDOM_WEIGHTS", "Read only the config, for timing.")
    ] = False,
    threads: Annotated[
        int | None, flag("THREADS", "For the CPU kernels; else one a core.", min=1)
    ] = None,
    drafts: Annotated[
        bool, flag("DRAFTS", "Compute likely tokens ahead. Replies are the same.")
    ] = True,
    format: Annotated[
        FormatName | None, flag("FORMAT", "Else derived from the template.", metavar="ID")
    ] = None,
    chat_template: Annotated[
        Path | None, flag("CHAT_TEMPLATE", "A Jinja file to use in place of the model's.")
    ] = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    served_model_name: Annotated[
        str | None, flag("SERVED_MODEL_NAME", "The name in /v1/models.")
    ] = None,
    steering: Annotated[
        Literal["off", "observe", "enforce"], flag("STEERING", "A request may choose otherwise.")
    ] = "enforce",
    loop_bias: Annotated[
        float, flag("LOOP_BIAS", "Taken from an opener's logit in a tool loop.", min=0, max=100)
    ] = 12.0,
    api_key: Annotated[
        list[str] | None, flag("API_KEY", "Repeat it, or use commas, for several.")
    ] = None,
    allow_no_api_key: Annotated[
        bool, flag("ALLOW_NO_API_KEY", "Listen beyond loopback with no key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None, flag("ALLOW_ORIGIN", "A web origin that may call, or *.")
    ] = None,
    max_queue: Annotated[
        int, flag("MAX_QUEUE", "Waiting sequences of one key; more get a 429.", min=1)
    ] = 512,
    keep_alive: Annotated[
        float, flag("KEEP_ALIVE", "Seconds between a silent stream's empty events.", min=0.01)
    ] = 10,
    grace_period: Annotated[
        float, flag("GRACE_PERIOD", "Seconds to finish requests after SIGTERM.", min=0)
    ] = 25,
    stall_timeout: Annotated[
        float, flag("STALL_TIMEOUT", "Seconds before a silent engine counts as dead.", min=1)
    ] = 60,
    log_format: Annotated[
        Literal["text", "json"], flag("LOG_FORMAT", "Of every line on standard error.")
    ] = "text",
) -> None:
    """Serve a model."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The hub reads it on import.
    import asyncio

    from scheduler.client import EngineClient, EngineError
    from scheduler.logs import configure_logs
    from scheduler.messages import Load, Mode, ModelOptions, TierOptions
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
        if cache_dir_size and not cache_dir:
            raise StartError("--cache-dir-size needs --cache-dir.")
        folder = cache_dir and cache_dir.expanduser().absolute()
        tiers = TierOptions(host_cache_memory, folder, cache_dir_size or CACHE_DIR_SIZE)
        with EngineClient(stall_timeout) as engine, ExitStack() as loading:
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
                kv_cache_dtype=kv_cache_dtype,
            )
            engine.begin(Load(options, drafts, settings.json_logs, tiers))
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
