"""The server's life: load the model, serve, drain."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar

from parsers.derivation.recognition import describe_doubt
from scheduler.client import EngineClient
from scheduler.messages import Progress, Ready
from server import limits
from server.app import build_app
from server.banner import banner, base_url
from server.connections import Connection
from server.download import Checkpoint
from server.listener import BACKLOG
from server.prompt.language import ModelText
from server.service import Service
from server.settings import Settings

log = logging.getLogger("reins")
LINGER_SECONDS = 2  # after the engine's death, so that health checks see a 503 and errors are sent
SENDING_SECONDS = 2  # for the last errors to reach their clients
GC_OBJECTS = 30_000  # between collections; a long history makes and frees nearly that many
# The event loop gives up the GIL at every system call, and waits this long to have it back.
SWITCH_SECONDS = 0.0005


async def run(
    engine: EngineClient,
    checkpoint: Checkpoint,
    text: ModelText,
    listener: socket.socket,
    settings: Settings,
    on_ready: Callable[[], None],
) -> int:
    """Returns the exit status."""
    if text.doubt:
        log.warning("%s", describe_doubt(text.doubt, text.language.format))
    model = await _load(engine, checkpoint, text, settings.json_logs)
    service = Service(engine, model, text, settings)
    server = _Server(service)
    gc.freeze()  # A full collection would otherwise walk all of transformers.
    gc.set_threshold(GC_OBJECTS, 2)
    sys.set_int_max_str_digits(limits.INTEGER_DIGITS)
    sys.setswitchinterval(SWITCH_SECONDS)
    on_ready()
    print(banner(service, text, base_url(listener)), flush=True)
    watch = asyncio.create_task(_watch(engine, server))
    await server.serve([listener])
    watch.cancel()
    return 1 if engine.fault else 0


async def _load(
    engine: EngineClient, checkpoint: Checkpoint, text: ModelText, json_logs: bool
) -> Ready:
    console = Console(stderr=True)
    is_live = console.is_terminal and not json_logs
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with ProgressBar(*columns, console=console, transient=True, disable=not is_live) as bar:
        task = bar.add_task("Starting", total=1)

        def show(progress: Progress) -> None:
            if not is_live and progress.stage != bar.tasks[0].description:
                log.info("%s...", progress.stage)
            bar.update(task, description=progress.stage, completed=progress.share)

        def fetch(names: list[str]) -> None:
            if checkpoint.repository:
                show(Progress("Downloading the weights"))
                bar.stop()  # The download draws bars of its own.
                checkpoint.fetch(names)
                bar.start()

        return await engine.start(text.language, show, fetch)


async def _watch(engine: EngineClient, server: "_Server") -> None:
    await engine.run()
    log.error("%s Exiting.", engine.fault)
    await asyncio.sleep(LINGER_SECONDS)
    server.stopping.set()


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        protocol: Any = partial(Connection, service.refused)
        config = uvicorn.Config(
            build_app(service),
            http=protocol,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            log_config=None,
            access_log=False,
            date_header=False,
            proxy_headers=False,
            timeout_keep_alive=4 * limits.SEND_SECONDS,  # an agent's tool may run for a while
        )
        super().__init__(config)
        self.stopping = asyncio.Event()
        self._service = service
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would cancel open requests at a second Ctrl-C, with a traceback each."""
        is_second = self.should_exit and sig == signal.SIGINT
        self.should_exit = True
        self._loop.call_soon_threadsafe(self._end_requests if is_second else self.stopping.set)

    async def main_loop(self) -> None:
        """Sleeps where uvicorn's own would wake ten times a second."""
        await self.stopping.wait()
        self._service.draining = True
        grace = self._service.settings.grace_seconds
        if count := len(self.server_state.tasks):
            requests = "1 open request" if count == 1 else f"{count} open requests"
            log.info("Waiting up to %g seconds for %s. Ctrl-C again stops now.", grace, requests)
        self._loop.call_later(grace, self._end_requests)

    def _end_requests(self) -> None:
        self._service.end_requests()
        self._loop.call_later(SENDING_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        """Those that are left are still sending a body, or are not reading their reply."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
