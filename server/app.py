"""Assembles the ASGI app, and turns every exception into an error of the right dialect."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from server.access import OPEN_PATH, Access
from server.errors import ApiError
from server.replies import error_response
from server.routes import router
from server.service import Service


def build_app(service: Service) -> ASGIApp:
    api = FastAPI(title="Reins", version=version("reins-server"), redoc_url=None)
    api.state.service = service
    api.include_router(router)
    for kind in (HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _respond)
    app: ASGIApp = Access(api, service.settings, service.refused)
    if origins := service.settings.allowed_origins:  # outermost, since a preflight carries no key
        app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _respond(http: Request, raised: Exception) -> Response:
    error, path = _as_api_error(raised, http), http.url.path
    if error.status_code != 500 and path != OPEN_PATH:
        # The route's pattern is logged and not the path, which the client wrote.
        http.app.state.service.refused(error, getattr(http.scope.get("route"), "path", None))
    return error_response(error, path)


def _as_api_error(error: Exception, http: Request) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            message = (
                f"{error.detail}: {http.method} {http.url.path[:200]}. /docs lists the routes."
            )
            status, summary = error.status_code, f"{error.detail}."
            return ApiError(message, status=status, headers=error.headers, summary=summary)
        case ClientDisconnect():
            return ApiError("The client has gone.", status=499)
    return ApiError("The server failed. Its log says why.", status=500)
