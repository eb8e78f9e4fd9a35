"""A small hub on loopback, which publishes one folder as owner/model."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        kind, _, rest = path.partition("/owner/model/")[2].partition("/")
        revision, _, name = rest.partition("/")
        commit = COMMITS.get(revision or "main", revision)
        if commit not in COMMITS.values():
            return self.reply(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        files = {
            str(file.relative_to(hub.folder)): file.read_bytes()
            for file in hub.folder.rglob("*")
            if file.is_file()
        }
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "tree":
            entries = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files
            ]
            return self.reply(json.dumps(entries).encode())
        if kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return self.reply(
                json.dumps({"id": "owner/model", "sha": commit, "siblings": siblings}).encode()
            )
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}
        if "Range" in self.headers and hub.takes_ranges:
            last = int(self.headers["Range"].removeprefix("bytes=0-"))
            part = files[name][: last + 1]
            extent = f"bytes 0-{len(part) - 1}/{len(files[name])}"
            return self.reply(part, 206, headers | {"Content-Range": extent})
        if self.command == "GET":
            hub.fetched.append((commit, name))
            if name.endswith(".safetensors"):
                hub.may_send_weights.wait(60)
        return self.reply(files[name], 200, headers)

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def publishing(folder, home):
    """Its `fetched` lists the whole files that it has sent, and `env` points a client at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, hub.fetched, hub.takes_ranges = folder, [], True
        hub.may_send_weights = threading.Event()
        hub.env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
