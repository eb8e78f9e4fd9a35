"""The routes that take a body. FastAPI describes them, but would parse and validate on the event
loop, where a large body holds up every stream. So each runs whole in a thread (see `lanes.py`).
"""

import inspect
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from server import bodies
from server.dialects.writer import Writer
from server.errors import ApiError
from server.service import Service
from server.uploads import decompressed

USUAL_COMPRESSION = 10


class Generate(NamedTuple):
    """What a route returns to have the engine write its reply."""

    writer: Writer
    stream: bool


class JsonRoute(APIRoute):
    """Takes every body for JSON, because `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if inspect.iscoroutinefunction(self.endpoint):
            return super().get_route_handler()
        adapter = TypeAdapter(get_type_hints(self.endpoint, include_extras=True)["body"])

        def prepare(sent: bytes, http: Request) -> Generate | Response:
            value = bodies.parse(decompressed(sent, http.headers.get("content-encoding", "")))
            try:
                outcome: Generate | Response = self.endpoint(adapter.validate_python(value), http)
            except ValidationError as error:
                raise _invalid(error) from None
            return outcome

        async def prepared(service: Service, http: Request) -> Generate | Response:
            async with service.uploads.body(http) as sent:
                size = len(sent) * (USUAL_COMPRESSION if "content-encoding" in http.headers else 1)
                job = service.lanes.run(partial(prepare, sent, http), size, http.state.owner)
                return await service.while_connected(http, job)

        async def handler(http: Request) -> Response:
            service: Service = http.app.state.service
            if isinstance(outcome := await prepared(service, http), Response):
                return outcome
            return await service.reply(http, outcome.writer, outcome.stream)

        return handler


def _invalid(error: ValidationError) -> ApiError:
    faults = error.errors(include_url=False, include_input=False)[:20]
    # Of a union's failures, the deepest is of the alternative that the client meant.
    fault = max(
        (own for own in faults if own["loc"][:1] == faults[0]["loc"][:1]),
        key=lambda own: len(own["loc"]),
    )
    steps = [s for s in fault["loc"] if isinstance(s, int) or not ("[" in s or s[:1].isupper())]
    field = bodies.field_name(steps)
    summary = f"A value in `{bodies.field_name(steps[:1]) or 'body'}` is invalid ({fault['type']})."
    return ApiError(f"`{field or 'body'}`: {fault['msg']}.", field or None, summary=summary)
