"""Stands between a client and the server, since clients hide the refusals that they survive."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx


class Exchange(NamedTuple):
    request: str
    body: str
    status: int
    reply: str


class Relay(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exchanges = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def refusals(self):
        return [(e.request, e.status, e.reply) for e in self.exchanges if e.status >= 400]


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        url, reply = self.server.upstream + self.path, b""
        with httpx.stream(self.command, url, content=body, timeout=None, trust_env=False) as answer:
            self.send_response(answer.status_code)
            self.send_header("content-type", answer.headers.get("content-type", "text/plain"))
            self.end_headers()
            try:
                for chunk in answer.iter_bytes():
                    reply += chunk
                    self.wfile.write(chunk)
            finally:
                request = f"{self.command} {self.path}"
                exchange = Exchange(request, body.decode(), answer.status_code, reply.decode())
                self.server.exchanges.append(exchange)

    do_GET = do_HEAD = do_POST = relay

    def log_message(self, *_):
        pass
