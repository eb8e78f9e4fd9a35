"""The server's life: take the port, load the model, serve, drain."""

import asyncio
import json
import logging
import socket
from types import FrameType

import uvicorn
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar

from parsers.derivation.recognition import describe_doubt
from scheduler.client import EngineClient
from scheduler.messages import Progress, Ready
from server import limits
from server.app import build_app
from server.errors import StartError
from server.prompt.language import ModelText
from server.service import SHUTTING_DOWN, Service
from server.settings import Settings

log = logging.getLogger("reins")
LINGER_SECONDS = 2  # after the engine's death, so that health checks see a 503 and errors are sent


async def run(
    engine: EngineClient, text: ModelText, listener: socket.socket, settings: Settings
) -> int:
    """Returns the exit status."""
    if text.doubt:
        log.warning("%s", describe_doubt(text.doubt, text.language.format))
    model = await _load(engine, text)
    service = Service(engine, model, text, settings)
    try:
        listener.listen(2048)
    except OSError as error:
        raise StartError("Another server took the port meanwhile. Pass another --port.") from error
    server = _Server(service)
    print(_banner(service, text, listener), flush=True)
    watch = asyncio.create_task(_watch(engine, server))
    await server.serve([listener])
    watch.cancel()
    return 1 if engine.fault else 0


async def _load(engine: EngineClient, text: ModelText) -> Ready:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with ProgressBar(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Starting", total=1)

        def show(progress: Progress) -> None:
            if not console.is_terminal and progress.stage != bar.tasks[0].description:
                console.print(f"{progress.stage}...", highlight=False)
            bar.update(task, description=progress.stage, completed=progress.share)

        return await engine.start(text.language, show)


async def _watch(engine: EngineClient, server: "_Server") -> None:
    await engine.run()
    log.error("%s Exiting.", engine.fault)
    await asyncio.sleep(LINGER_SECONDS)
    server.stopping.set()


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            build_app(service),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            date_header=False,
            proxy_headers=False,
            timeout_keep_alive=4 * limits.SEND_SECONDS,  # an agent's tool may run for a while
            timeout_graceful_shutdown=int(service.settings.grace_seconds) + 3,
        )
        super().__init__(config)
        self.stopping = asyncio.Event()
        self._service = service
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._loop.call_soon_threadsafe(self.stopping.set)

    async def main_loop(self) -> None:
        """Sleeps where uvicorn's own would wake ten times a second."""
        await self.stopping.wait()
        service = self._service
        service.draining = True
        self._loop.call_later(
            service.settings.grace_seconds, service.engine.fail_all, SHUTTING_DOWN
        )


def _banner(service: Service, text: ModelText, listener: socket.socket) -> str:
    model, (host, port, *_) = service.model, listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer $REINS_API_KEY"' if service.settings.api_keys else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    caveat = " (calls may not be read; see --format)" if text.doubt else ""
    if not text.has_template:
        caveat = " (the model has no chat template, so a plain one is used)"
    return (
        f"Reins is serving {service.name} at {url}/v1\n"
        f"  format   {text.language.format.name}{caveat}\n"
        f"  device   {model.device}, {model.dtype}\n"
        f"  context  {model.max_length:,} tokens, in a KV cache of {model.cache_tokens:,}\n"
        f"Try it:\n  curl {url}/v1/chat/completions{key} -d '{body}'"
    )
