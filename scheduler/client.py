"""The HTTP process's end of the engine: starts it, sends it requests, and watches over it."""

import asyncio
import contextlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from scheduler.messages import (
    LENGTH,
    Abort,
    Failure,
    Language,
    Load,
    Progress,
    Ready,
    Refusal,
    Request,
    Stats,
    Step,
    Update,
    frame,
)

Listener = Callable[[Update], None]


class EngineError(Exception):
    """The engine could not start."""


class EngineClient:
    def __init__(self, load: Load, stall_seconds: float) -> None:
        """Starts the process, which loads the weights while the caller does other things."""
        self.stats = Stats()
        self.fault: str | None = None  # why the engine is gone
        self._stall_seconds = stall_seconds
        self._listeners: dict[int, Listener] = {}
        self._ids = itertools.count()
        self._heard = time.monotonic()
        self._unanswered = False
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
        self._socket.sendall(frame(load))

    @property
    def open_requests(self) -> int:
        return len(self._listeners)

    async def start(self, language: Language, progress: Callable[[Progress], None]) -> Ready:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(frame(language))
        while isinstance(message := await self._receive(), Progress):
            progress(message)
        if isinstance(message, Ready):
            return message
        if isinstance(message, Refusal):
            raise EngineError(message.reason)
        if self._process.wait() == -9:
            raise EngineError("The engine was killed, probably for memory. Choose a smaller model.")
        raise EngineError(
            f"The engine exited with status {self._process.returncode} while loading."
        )

    async def run(self) -> None:
        """Delivers updates until the engine is gone, and then fails every open request."""
        while isinstance(step := await self._receive(), Step):
            self.stats, self._heard, self._unanswered = step.stats, time.monotonic(), False
            for update in step.updates:
                if listener := self._listeners.get(update.id):
                    if update.end:
                        del self._listeners[update.id]
                    listener(update)
        self.fault = self.fault or "The engine has died."
        self.fail_all(self.fault)

    def submit(self, request: Request, listener: Listener) -> int:
        """Returns the id that the request is given."""
        request = replace(request, id=next(self._ids))
        self._ask(request)
        self._listeners[request.id] = listener
        return request.id

    def prod(self) -> None:
        """Makes an idle engine answer, so that one which has stalled is found out."""
        if not self._awaited and not self.fault:
            self._ask(Abort(next(self._ids)))

    def abort(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None) and not self.fault:
            self._writer.write(frame(Abort(request_id)))

    def fail_all(self, reason: str) -> None:
        for request_id, listener in list(self._listeners.items()):
            self.abort(request_id)
            listener(Update(request_id, [], [], end=Failure(reason, status=503)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    @property
    def _awaited(self) -> bool:
        return self._unanswered or bool(self._listeners)

    def _ask(self, message: Request | Abort) -> None:
        if not self._awaited:
            self._heard = time.monotonic()
        self._unanswered = True
        self._writer.write(frame(message))
        if not self._alarm:
            self._watch()

    def _watch(self) -> None:
        """Keeps a timer only while an answer is due, so that an idle server never wakes."""
        self._alarm, left = None, self._heard + self._stall_seconds - time.monotonic()
        if self._awaited and left > 0:
            self._alarm = asyncio.get_running_loop().call_later(left, self._watch)
        elif self._awaited:
            self.fault = f"The engine has not answered for {self._stall_seconds:g} seconds."
            self._process.kill()
            self._writer.transport.abort()

    async def _receive(self) -> Any:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            header = await self._reader.readexactly(LENGTH.size)
            return pickle.loads(await self._reader.readexactly(*LENGTH.unpack(header)))
        return None
