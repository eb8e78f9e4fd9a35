"""The engine's own process. It shares no GIL with HTTP, and sends one or two messages a step.

The main thread runs steps. Another reads the socket, and ends the process when the server goes.
"""

import gc
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from logits.guide import Grammars, Guide
from parsers.vocabulary import Vocabulary
from runtime.batch import PAGE_SIZE
from runtime.errors import LoadError, one_line
from runtime.model import Model
from scheduler.engine import Engine, failure
from scheduler.messages import (
    LENGTH,
    Abort,
    Language,
    Load,
    Progress,
    Ready,
    Refusal,
    Request,
    Step,
    Update,
    frame,
)


class EngineProcess:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._compilers = ThreadPoolExecutor(2, "grammars")
        self._compiling: set[int] = set()

    def run(self) -> None:
        receiver = threading.Thread(target=self._receive, daemon=True)
        receiver.start()
        try:
            engine, grammars = self._load()
        except Exception as error:
            known = isinstance(error, LoadError)
            self._send(
                Refusal(str(error) if known else f"Cannot load the model: {one_line(error)}")
            )
            receiver.join()  # leaving now would reset the socket, and the reason with it
            return
        gc.freeze()  # a full collection would otherwise walk all of torch and transformers
        while True:
            updates = self._take_messages(engine, grammars)
            if updates or not engine.jobs:
                self._send(Step(updates, engine.stats))
            if engine.jobs:
                for updates in engine.step():
                    self._send(Step(updates, engine.stats))

    def _load(self) -> tuple[Engine, Grammars]:
        load: Load = self._inbox.get()
        model = Model(load.options, lambda share: self._send(Progress("Loading", share)))
        self._send(Progress("Warming up (a first start also compiles kernels)"))
        language: Language = self._inbox.get()
        vocabulary = Vocabulary(
            language.tokenizer, model.vocab_size, language.ends, language.format, language.turn_ends
        )
        engine, grammars = Engine(model, vocabulary, load.drafting), Grammars(vocabulary)
        sizes = model.vocab_size, model.max_length, model.pages * PAGE_SIZE, PAGE_SIZE
        self._send(Ready(str(model.device), model.precision, *sizes))
        return engine, grammars

    def _take_messages(self, engine: Engine, grammars: Grammars) -> list[Update]:
        """Waits for the first only if there is nothing else to do."""
        messages = [] if engine.jobs else [self._inbox.get()]
        messages += (self._inbox.get() for _ in range(self._inbox.qsize()))
        updates = []
        for message in messages:
            match message:
                case Abort(request_id):
                    self._compiling.discard(request_id)
                    engine.abort(request_id)
                case Request(grammar=None):
                    updates.append(_start(engine, message, None))
                case Request():
                    self._compiling.add(message.id)
                    self._compilers.submit(self._compile, grammars, message)
                case (request, outcome) if request.id in self._compiling:
                    self._compiling.remove(request.id)
                    updates.append(_start(engine, request, outcome))
        return updates

    def _compile(self, grammars: Grammars, request: Request) -> None:
        try:
            self._inbox.put((request, grammars.guide(request.grammar or "")))
        except BaseException as error:  # a panic in llguidance is no Exception
            self._inbox.put(
                (request, error if isinstance(error, Exception) else RuntimeError(error))
            )

    def _receive(self) -> None:
        try:
            stream = self._connection.makefile("rb")
            while header := stream.read(LENGTH.size):
                self._inbox.put(pickle.loads(stream.read(*LENGTH.unpack(header))))
        finally:
            os._exit(0)

    def _send(self, message: object) -> None:
        try:
            self._connection.sendall(frame(message))
        except OSError:
            os._exit(0)


def _start(engine: Engine, request: Request, guide: Guide | Exception | None) -> Update:
    try:
        if isinstance(guide, Exception):
            raise guide
        engine.add(request, guide)
    except Exception as error:
        return Update(request.id, [], [], end=failure(error))
    return Update(request.id, [], [])


def main() -> None:
    # A supervisor signals every process of a service, but the server may still be draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s %(message)s")
    with torch.inference_mode():
        EngineProcess(socket.socket(fileno=int(sys.argv[1]))).run()


if __name__ == "__main__":
    main()
