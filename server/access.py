"""Who may call. This wraps the whole app, so a route added later is guarded without asking."""

import hashlib
import hmac
import re
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from server.errors import ApiError
from server.listener import is_loopback
from server.replies import error_response
from server.settings import Settings

OPEN_PATH = "/health"
_HOST = re.compile(r"\[(?P<six>[^\]]+)\](:\d*)?|(?P<name>[^:]+)(:\d*)?")


class Access:
    def __init__(
        self, app: ASGIApp, settings: Settings, refused: Callable[[ApiError], None]
    ) -> None:
        self._refused = refused
        self._app = app
        self._settings = settings
        self._digests = [_digest(key.encode()) for key in settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_browser(headers)
            owner = "" if scope["path"] == OPEN_PATH else self._owner(headers)
        except ApiError as error:
            self._refused(error)
            await error_response(error, scope["path"])(scope, receive, send)
            return
        scope["state"] = {"owner": owner, "arrived": time.monotonic()}
        await self._app(scope, receive, send)

    def _check_browser(self, headers: Headers) -> None:
        """A web page can call loopback: directly, or by pointing its own name at it."""
        settings, host = self._settings, headers.get("host", "localhost")
        found = _HOST.fullmatch(host)
        if (
            settings.loopback
            and not self._digests
            and not (found and is_loopback(found["six"] or found["name"]))
        ):
            raise ApiError(
                "The `Host` header is not a loopback name. Other names need --api-key.",
                status=403,
            )
        allowed = {f"http://{host}", f"https://{host}", *settings.allowed_origins}
        if "origin" in headers and not allowed & {headers["origin"], "*"}:
            raise ApiError(
                "Requests from this `Origin` are refused. See --allow-origin.", status=403
            )

    def _owner(self, headers: Headers) -> str:
        if not self._digests:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = _digest(offered.strip().encode("latin-1"))
            matches = [hmac.compare_digest(digest, known) for known in self._digests]
            if any(matches):
                return digest.hex()  # The disk cache must not depend on the keys' order.
        raise ApiError(
            "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key`.",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _digest(key: bytes) -> bytes:
    """Of one length, so that a comparison's time tells nothing of a key's."""
    return hashlib.sha256(key).digest()
