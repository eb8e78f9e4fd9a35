"""What the benchmarks that talk to a server have in common."""

import json
import urllib.request

URL = "http://127.0.0.1:8000"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def request(url, path, body):
    return OPENER.open(url + path, json.dumps(body).encode(), timeout=3600)


def post(url, path, **body):
    with request(url, path, body) as response:
        return json.load(response)


def user(text):
    return {"role": "user", "content": text}


def downloaded(model):
    """Its folder, for a benchmark that loads the model itself."""
    from runtime.weights.checkpoint import weight_files
    from server.download import locate

    checkpoint = locate(model)
    weight_files(checkpoint.folder, checkpoint.fetch)
    return checkpoint.folder
