"""The engine's own process. It shares no GIL with HTTP, and sends one or two messages a step.

The main thread runs steps. Another reads the socket, and ends the process when the server goes.
"""

import gc

if __name__ == "__main__":
    gc.disable()  # Collecting would take a quarter of the time that the imports do.

import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch

from logits.guide import Grammars, Guide
from parsers.vocabulary import Vocabulary
from runtime.batch import PAGE_SIZE
from runtime.check import check
from runtime.errors import LoadError, one_line
from runtime.model import Model
from scheduler.engine import Engine, failure
from scheduler.logs import configure_logs
from scheduler.memory import Trimmer
from scheduler.messages import (
    LENGTH,
    Abort,
    Check,
    Fetch,
    Language,
    Load,
    Progress,
    Ready,
    Refusal,
    Request,
    Step,
    Submission,
    Update,
    frame,
)
from scheduler.tiers.opening import open_disk, open_host, resolve

log = logging.getLogger("reins")

LARGE_GRAMMAR = 100_000  # characters; a smaller one compiles within about 0.1 s


class _Compiled(NamedTuple):
    requests: list[Request]
    guides: list[Guide] | Exception


class EngineProcess:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Large grammars queue apart, so that a small one never waits for them.
        self._compilers = {large: ThreadPoolExecutor(1, "grammars") for large in (False, True)}
        self._compiling: set[int] = set()
        self._engine: Engine | None = None

    def run(self) -> None:
        receiver = threading.Thread(target=self._receive, daemon=True)
        receiver.start()
        first: Load | Check = self._inbox.get()
        try:
            if isinstance(first, Load):
                engine, grammars = self._load(first)
            else:
                self._send(check(first.options))
                return receiver.join()
        except Exception as error:
            known = isinstance(error, LoadError)
            self._send(
                Refusal(str(error) if known else f"Cannot load the model: {one_line(error)}")
            )
            return receiver.join()  # Leaving now would reset the socket, and the answer with it.
        gc.freeze()  # a full collection would otherwise walk all of torch and transformers
        trimmer = Trimmer()
        while True:
            updates = self._take_messages(engine, grammars)
            if updates or not engine.jobs:
                self._send(Step(updates, engine.stats))
            if engine.jobs:
                for updates in engine.step():
                    self._send(Step(updates, engine.stats))
                if any(update.end for update in updates):
                    trimmer.trim_if_grown()

    def _load(self, load: Load) -> tuple[Engine, Grammars]:
        configure_logs(load.json_logs)
        read_language: Callable[[], Language] = cache(self._inbox.get)

        def fetch(names: list[str]) -> None:
            self._send(Fetch(names))
            read_language()  # It was sent before the answer.
            self._inbox.get()

        disk = open_disk(load.tiers)  # A bad folder is refused before the long load.
        model = Model(load.options, lambda share: self._send(Progress("Loading", share)), fetch)
        self._send(Progress("Warming up (a first start also compiles kernels)"))
        language = read_language()
        vocabulary = Vocabulary(
            language.tokenizer, model.vocab_size, language.ends, language.format, language.turn_ends
        )
        tiers = resolve(load.tiers, model)
        engine = Engine(model, vocabulary, load.drafting, open_host(tiers) + disk)
        grammars, self._engine = Grammars(vocabulary), engine
        ready = Ready(
            device=str(model.device),
            dtype=model.precision,
            int8_cache=load.options.kv_cache_dtype == "int8",
            format=model.format,
            vocab_size=model.vocab_size,
            max_length=model.max_length,
            cache_tokens=model.cache_tokens,
            page_size=PAGE_SIZE,
            path=model.path,
            graphs=model.has_graphs,
            uncut_length=load.options.max_model_len or model.own_length,
            state_slots=model.slots,
            most_running=model.limits.sequences,
            tiers=tiers,
        )
        self._send(ready)
        return engine, grammars

    def _take_messages(self, engine: Engine, grammars: Grammars) -> list[Update]:
        """Waits for the first only if there is nothing else to do."""
        messages = [] if engine.jobs else [self._inbox.get()]
        messages += (self._inbox.get() for _ in range(self._inbox.qsize()))
        updates: list[Update] = []
        for message in messages:
            match message:
                case Abort(request_id):
                    self._compiling.discard(request_id)
                    engine.abort(request_id)
                case Submission(requests) if source := requests[0].grammar:
                    self._compiling |= {request.id for request in requests}
                    compiler = self._compilers[len(source) > LARGE_GRAMMAR]
                    compiler.submit(self._compile, grammars, source, requests)
                case Submission(requests):
                    updates += (_start(engine, request, None) for request in requests)
                case _Compiled(requests, guides):
                    for index, request in enumerate(requests):
                        if request.id in self._compiling:
                            self._compiling.remove(request.id)
                            guide = guides if isinstance(guides, Exception) else guides[index]
                            updates.append(_start(engine, request, guide))
        return updates

    def _compile(self, grammars: Grammars, source: str, requests: list[Request]) -> None:
        if not any(request.id in self._compiling for request in requests):
            return  # The client has gone.
        try:
            first = grammars.guide(source)
            self._inbox.put(_Compiled(requests, [first, *(first.sibling() for _ in requests[1:])]))
        except BaseException as error:  # a panic in llguidance is no Exception
            fault = error if isinstance(error, Exception) else RuntimeError(error)
            self._inbox.put(_Compiled(requests, fault))

    def _receive(self) -> None:
        try:
            stream = self._connection.makefile("rb")
            while header := stream.read(LENGTH.size):
                self._inbox.put(pickle.loads(stream.read(*LENGTH.unpack(header))))
        finally:
            self._exit()

    def _send(self, message: object) -> None:
        try:
            self._connection.sendall(frame(message))
        except OSError:
            self._exit()

    def _exit(self) -> None:
        try:
            if self._engine:
                self._engine.close()
        finally:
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
    gc.freeze()
    gc.enable()
    # A supervisor signals every process of a service, but the server may still be draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with torch.inference_mode():
            EngineProcess(socket.socket(fileno=int(sys.argv[1]))).run()
    except BaseException:
        log.exception("The engine cannot go on")
        os._exit(1)  # A clean exit would wait for threads, and for a device that may be stuck.


if __name__ == "__main__":
    main()
