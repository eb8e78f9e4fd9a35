"""The time to a long prompt's first token: cold, and from `--cache-dir` after a restart. For Linux.

python -m benchmarks.restart MODEL [--tokens 16000] [further flags for the server]

The cache's files are dropped from memory before each start, so the disk itself is read. A third
start loads the prompt beside a running stream, and reports that stream's gaps.
"""

import argparse
import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from benchmarks.client import request, user
from benchmarks.race import passage
from tests.serving import Server

CHAT = "/v1/chat/completions"


@contextmanager
def restarted(model, folder, flags):
    os.sync()
    for file in Path(folder).glob("*/*"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with Server(model, "--cache-dir", folder, *flags) as server:
        yield server
        server.process.terminate()
        server.process.wait()


def prompt_of(server, tokens):
    text = passage(random.Random(0), 8 * tokens)
    ids = server.ok("/tokenize", prompt=text)["tokens"][:tokens]
    return server.ok("/detokenize", tokens=ids)["prompt"] + "\n\nSummarise this text."


def ask(server, text):
    """Returns the seconds to the first token, the reply, and its usage."""
    body = {"messages": [user(text)], "max_tokens": 64, "temperature": 0, "stream": True}
    started, first, reply = time.perf_counter(), None, ""
    with request(server.url, CHAT, body | {"stream_options": {"include_usage": True}}) as lines:
        for chunk in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            reply += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            first = first or (reply and time.perf_counter() - started)
    return first, reply, chunk["usage"]


def gaps_beside(server, text):
    """Between a stream's events: before the prompt is sent, and until it has its first token."""
    with server.endless() as lines, ThreadPoolExecutor(1) as pool:
        events = (time.perf_counter() for line in lines if line)
        before = [next(events) for _ in range(50)]
        body = {"messages": [user(text)], "max_tokens": 1}
        loading, during = pool.submit(server.chat, **body), before[-1:]
        while not loading.done():
            during.append(next(events))
    return ([later - earlier for earlier, later in pairwise(own)] for own in (before, during))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=16_000)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        with restarted(args.model, folder, flags) as server:
            text = prompt_of(server, args.tokens)
            cold, expected, usage = ask(server, text)
        size = sum(file.stat().st_size for file in Path(folder).glob("*/*"))
        print(
            f"cold: {cold:.2f} s for {usage['prompt_tokens']} tokens; {size / 1e6:.0f} MB on disk"
        )
        with restarted(args.model, folder, flags) as server:
            warm, reply, usage = ask(server, text)
        print(
            f"after a restart: {warm:.2f} s, {cold / warm:.0f} times sooner, "
            f"{usage['prompt_tokens_details']['cached_tokens']} tokens cached, "
            f"{'the same' if reply == expected else 'ANOTHER'} reply"
        )
        with restarted(args.model, folder, flags) as server:
            for label, gaps in zip(("alone", "beside"), gaps_beside(server, text), strict=True):
                print(f"a stream's longest gap, {label}: {max(gaps) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
