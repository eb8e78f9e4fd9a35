"""The HTTP process's end of the engine: starts it, sends it requests, and watches over it."""

import asyncio
import contextlib
import itertools
import math
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from scheduler.messages import (
    LENGTH,
    Abort,
    Check,
    Failure,
    Fetch,
    Language,
    Load,
    Progress,
    Ready,
    Refusal,
    Report,
    Request,
    Stats,
    Step,
    Submission,
    Update,
    frame,
)

Listener = Callable[[int, Update], None]  # takes the number of a choice, and its news

WATCH_TICKS = 10  # in each stall timeout
EXIT_SECONDS = 4


class EngineError(Exception):
    """The engine could not start."""


class EngineClient:
    def __init__(self, stall_seconds: float = math.inf) -> None:
        """Starts the process, which imports torch while the caller finds the model."""
        self.stats = Stats()
        self.fault: str | None = None  # why the engine is gone
        self._stall_seconds = stall_seconds
        self._open: dict[int, tuple[Request, Listener]] = {}
        self._ids = itertools.count()
        self._silent_ticks = 0
        self._unanswered = False
        self._writes_to_disk = False
        self._alarm: asyncio.TimerHandle | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "scheduler.process", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the server, which drains first
                # Idle BLAS threads would only spin beside the kernels' own.
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            )

    def begin(self, job: Load | Check) -> None:
        """The engine works on it while the caller does other things."""
        with contextlib.suppress(ConnectionError):  # Its death is reported with its answer.
            self._socket.sendall(frame(job))

    @property
    def open_requests(self) -> list[Request]:
        return [request for request, _ in self._open.values()]

    async def start(
        self,
        language: Language,
        progress: Callable[[Progress], None],
        fetch: Callable[[list[str]], None],
    ) -> Ready:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(frame(language))
        while isinstance(message := await self._receive(), Progress | Fetch):
            if isinstance(message, Progress):
                progress(message)
            else:
                fetch(message.names)
                self._writer.write(frame(message))
        if not isinstance(message, Ready):
            raise self._failure(message)
        self._writes_to_disk = bool(message.tiers.folder)
        return message

    async def report(self) -> Report:
        """The answer to a `Check`."""
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        if not isinstance(message := await self._receive(), Report):
            raise self._failure(message)
        return message

    async def run(self) -> None:
        """Delivers updates until the engine is gone, and then fails every open request."""
        while isinstance(step := await self._receive(), Step):
            self.stats, self._silent_ticks, self._unanswered = step.stats, 0, False
            for update in step.updates:
                if update.id in self._open:
                    request, listener = self._open[update.id]
                    if update.end:
                        del self._open[update.id]
                    listener(request.choice, update)
        self.fault = self.fault or "The engine has died."
        self.fail_all(self.fault)

    def submit(self, requests: list[Request], listener: Listener) -> list[int]:
        """Returns the ids that the requests are given."""
        requests = [replace(r, id=next(self._ids), choice=i) for i, r in enumerate(requests)]
        self._ask(Submission(requests))
        self._open |= {request.id: (request, listener) for request in requests}
        return [request.id for request in requests]

    def prod(self) -> None:
        """Makes an idle engine answer, so that one which has stalled is found out."""
        if not self._awaited and not self.fault:
            self._ask(Abort(next(self._ids)))

    def abort(self, request_id: int) -> None:
        if self._open.pop(request_id, None) and not self.fault:
            self._writer.write(frame(Abort(request_id)))

    def fail_all(self, reason: str) -> None:
        for request, listener in list(self._open.values()):
            self.abort(request.id)
            listener(request.choice, Update(request.id, [], [], end=Failure(reason, status=503)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writes_to_disk:  # It finishes writing once it sees that the server has gone.
            self._socket.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        self._process.kill()
        self._process.wait()

    @property
    def _awaited(self) -> bool:
        return self._unanswered or bool(self._open)

    def _failure(self, message: Refusal | None) -> EngineError:
        if message:
            return EngineError(message.reason)
        if (status := self._process.wait()) == -9:
            return EngineError(
                "The engine was killed, probably for memory. Choose a smaller model."
            )
        return EngineError(f"The engine exited with status {status} while loading.")

    def _ask(self, message: Submission | Abort) -> None:
        if not self._awaited:
            self._silent_ticks = 0
        self._unanswered = True
        self._writer.write(frame(message))
        if not self._alarm:
            self._watch()

    def _watch(self) -> None:
        """Counts its own ticks and not the clock, so that a machine's sleep is only one of them.
        It ticks only while an answer is due, so that an idle server never wakes.
        """
        self._alarm = None
        if self._awaited and self._silent_ticks <= WATCH_TICKS:
            self._silent_ticks += 1
            tick = self._stall_seconds / WATCH_TICKS
            self._alarm = asyncio.get_running_loop().call_later(tick, self._watch)
        elif self._awaited:
            self.fault = f"The engine has not answered for {self._stall_seconds:g} seconds."
            self._process.kill()
            self._writer.transport.abort()

    async def _receive(self) -> Any:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            header = await self._reader.readexactly(LENGTH.size)
            return pickle.loads(await self._reader.readexactly(*LENGTH.unpack(header)))
        return None
