"""Assembles the ASGI app, and turns every exception into an error of the right dialect."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from server.access import Access
from server.bodies import JsonResponse, field_name
from server.errors import ApiError
from server.routes import router
from server.service import Service


def build_app(service: Service) -> ASGIApp:
    api = FastAPI(title="Reins", version=version("reins-server"), redoc_url=None)
    api.state.service = service
    api.include_router(router)
    for kind in (
        HTTPException,
        RequestValidationError,
        ValidationError,
        ClientDisconnect,
        Exception,
    ):
        api.add_exception_handler(kind, _respond)
    app: ASGIApp = Access(api, service.settings)
    if origins := service.settings.allowed_origins:  # outermost, since a preflight carries no key
        app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _respond(http: Request, raised: Exception) -> Response:
    error = _as_api_error(raised, http)
    return JsonResponse(error.for_path(http.url.path), error.status_code, error.headers)


def _as_api_error(error: Exception, http: Request) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            message = (
                f"{error.detail}: {http.method} {http.url.path[:200]}. /docs lists the routes."
            )
            return ApiError(message, status=error.status_code, headers=error.headers)
        case RequestValidationError() | ValidationError():
            # Of a union's failures, the deepest is of the alternative that the client meant.
            first = error.errors()[0]["loc"][:2]
            fault = max(
                (e for e in error.errors()[:20] if e["loc"][:2] == first),
                key=lambda e: len(e["loc"]),
            )
            steps = [
                s for s in fault["loc"] if isinstance(s, int) or not ("[" in s or s[:1].isupper())
            ]
            field = field_name(steps[1:] if steps[:1] == ["body"] else steps)
            return ApiError(f"`{field or 'body'}`: {fault['msg']}.", field or None)
        case ClientDisconnect():
            return ApiError("The client has gone.", status=499)
    return ApiError("The server failed. Its log says why.", status=500)
