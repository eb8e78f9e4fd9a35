"""One HTTP request's sequences in the engine: their updates, their metrics and their log line."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from parsers.events import CallEnd, Rejected
from scheduler.client import EngineClient
from scheduler.messages import Failure, Finish, Request, Update
from server import limits
from server.errors import ApiError
from server.metrics import Metrics

log = logging.getLogger("reins")

NOTICE_SECONDS = 1  # without a first token, after which the log says that a request has arrived


class Run:
    def __init__(
        self,
        name: str,
        requests: list[Request],
        engine: EngineClient,
        metrics: Metrics,
        arrived: float,
    ):
        self._name = name
        self._requests = requests
        self._engine = engine
        self._metrics = metrics
        self._arrived = arrived
        self._unsent: deque[tuple[int, Update]] = deque()
        self._news = asyncio.Event()
        self._error: ApiError | None = None
        self._accepted: set[int] = set()
        self._last_token: dict[int, float] = {}
        self._first_token: float | None = None
        self._tokens = 0
        self._finishes: list[Finish] = []
        self._ids = engine.submit(requests, self._hear)
        self._notice = asyncio.get_running_loop().call_later(NOTICE_SECONDS, self._log_waiting)

    async def accepted(self) -> None:
        """Raises if the engine refuses a sequence, so that the client gets a status for it."""
        while len(self._accepted) < len(self._ids) and not self._error:
            await self._news.wait()
            self._news.clear()
        if self._error and len(self._accepted) < len(self._ids):
            raise self._error

    async def updates(
        self, patience: float | None = None
    ) -> AsyncIterator[list[tuple[int, Update]]]:
        """All that has come, by choice; or nothing, after `patience` seconds without news."""
        loop = asyncio.get_running_loop()
        while self._unsent or not (self._error or len(self._finishes) == len(self._ids)):
            if not self._unsent:
                self._news.clear()
                timer = patience and loop.call_later(patience, self._news.set)
                await self._news.wait()
                if timer:
                    timer.cancel()
            batch, self._unsent = list(self._unsent), deque()
            yield batch
        if self._error:
            raise self._error

    def close(self) -> None:
        """Must be called once, however the request ends."""
        self._abort()
        self._notice.cancel()
        done = len(self._finishes) == len(self._ids)
        outcome = "error" if self._error else self._finishes[0].reason if done else "disconnected"
        self._metrics.requests.labels(outcome).inc()
        line: dict[str, Any] = {
            "id": self._name,
            "outcome": outcome,
            "prompt_tokens": len(self._requests[0].prompt),
            "cached_tokens": self._finishes[0].cached_tokens if self._finishes else None,
            "completion_tokens": self._tokens,
            "first_token_seconds": self._first_token
            and round(self._first_token - self._arrived, 3),
            "seconds": round(time.monotonic() - self._arrived, 3),
        }
        log.info("request", extra={"fields": line})

    def _log_waiting(self) -> None:
        if self._first_token is None:
            fields = {"id": self._name, "prompt_tokens": len(self._requests[0].prompt)}
            log.info("arrived; waiting for its prefill", extra={"fields": fields})

    def _abort(self) -> None:
        for request_id in self._ids:
            self._engine.abort(request_id)

    def _hear(self, choice: int, update: Update) -> None:
        if isinstance(update.end, Failure):
            self._error = _as_error(update.end)
        elif len(self._unsent) > limits.UNSENT_UPDATES * len(self._ids):
            self._error = ApiError("The client is not reading its stream.", status=408)
        elif choice in self._accepted:
            self._count(choice, update)
            self._unsent.append((choice, update))
        else:
            self._accepted.add(choice)
        if self._error:
            self._abort()
        self._news.set()

    def _count(self, choice: int, update: Update) -> None:
        metrics, now = self._metrics, time.monotonic()
        if update.tokens:
            self._tokens += update.tokens
            metrics.generated_tokens.inc(update.tokens)
            if choice in self._last_token:
                for _ in range(update.tokens):
                    metrics.between_tokens.observe((now - self._last_token[choice]) / update.tokens)
            else:
                metrics.first_token.observe(now - self._arrived)
            self._last_token[choice], self._first_token = now, self._first_token or now
        for event in update.events:
            if isinstance(event, CallEnd):
                metrics.tool_calls.labels("delivered").inc()
            elif isinstance(event, Rejected):
                metrics.tool_calls.labels("rejected").inc()
                fields = {"id": self._name, "characters": len(event.text)}
                log.warning("rejected a call frame", extra={"fields": fields})
        if isinstance(finish := update.end, Finish):
            self._finishes.append(finish)
            metrics.prompt_tokens.inc(len(self._requests[choice].prompt))
            metrics.cached_tokens.inc(finish.cached_tokens)
            for intervention in finish.interventions:
                metrics.interventions.labels(
                    intervention.kind, str(intervention.enforced).lower()
                ).inc()


def _as_error(failure: Failure) -> ApiError:
    """What follows the colon comes from a library, which may quote the request."""
    return ApiError(failure.message, status=failure.status, summary=failure.message.split(":")[0])
