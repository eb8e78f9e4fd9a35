"""Answers 503 until the model is ready, so that a health check can tell loading from dead."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from server import limits
from server.errors import ApiError

_LOADING = ApiError("The model is loading. Try again shortly.", status=503, code="loading")


class _Handler(BaseHTTPRequestHandler):
    timeout = limits.HEAD_SECONDS

    def _refuse(self) -> None:
        with suppress(OSError, ValueError):
            # A client that is still sending would see a reset, and not the answer.
            length = min(int(self.headers.get("content-length", 0)), limits.BODY_BYTES)
            while length > 0 and (chunk := self.rfile.read(min(length, 1 << 16))):
                length -= len(chunk)
            body = json.dumps(_LOADING.for_path(self.path)).encode()
            self.send_response(_LOADING.status_code)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Retry-After", "5")
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_POST = do_DELETE = do_OPTIONS = _refuse

    def log_message(self, *_: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_: Any) -> None:
        """A client that hangs up is no news."""


@contextmanager
def answering(listener: socket.socket) -> Iterator[None]:
    """In a thread, because loading blocks this one, and before FastAPI has been imported."""
    with _Server(listener.getsockname(), _Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener.dup()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
