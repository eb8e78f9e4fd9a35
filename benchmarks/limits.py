"""Sends the worst request at each limit, on each route, eight at once, and meanwhile times a health
check and a one-token request. The server is killed if its two processes pass 4 GB.

python -m benchmarks.limits [--model MODEL] [--only PATTERN]
"""

import argparse
import json
import multiprocessing
import random
import re
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.client import OPENER, post, user
from benchmarks.worst import CASES
from tests.serving import Server

AT_ONCE = 8
MEMORY_CAP = 4 * 10**9
TARGETS = 0.25, 1.0  # seconds, for the health check and the one-token request
SHORT = {"max_tokens": 1, "max_output_tokens": 1}


def watch(url, pid, worst):
    """In a process of its own, so that making and sending the bodies cannot delay it."""
    server = psutil.Process(pid)
    processes = [server, *server.children()]

    def health():
        OPENER.open(f"{url}/health").read()

    def one_token():
        post(url, "/v1/chat/completions", messages=[user("Hi")], max_tokens=1)

    def repeat(index, probe, pause):
        while True:
            started = time.perf_counter()
            try:
                probe()
            except OSError:
                started = -float("inf")
            worst[index] = max(worst[index], time.perf_counter() - started)
            time.sleep(pause)

    pool = ThreadPoolExecutor()
    pool.submit(repeat, 0, health, 0.03)
    pool.submit(repeat, 1, one_token, 0.3)
    while server.is_running():
        worst[2] = max(worst[2], sum(process.memory_info().rss for process in processes))
        if worst[2] > MEMORY_CAP:
            server.kill()
        time.sleep(0.02)


def send(url, body):
    headers = {"Content-Encoding": "gzip"} if body.startswith(b"\x1f\x8b") else {}
    try:
        with OPENER.open(urllib.request.Request(url, body, headers)) as response:
            while response.read(1 << 20):
                pass
            return response.status
    except urllib.error.HTTPError as refusal:
        return refusal.code


def encoded(body, salt):
    if isinstance(body, bytes):
        return body
    return json.dumps(SHORT | body | {"cache_salt": salt}, separators=(",", ":")).encode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="a regular expression for the names of cases")
    options = parser.parse_args()
    worst, missed = multiprocessing.Array("d", 3), 0
    with Server(options.model, "--kv-cache-memory", "500M") as server:
        post(server.url, "/v1/chat/completions", messages=[user("Hi")], max_tokens=1)
        arguments = server.url, server.process.pid, worst
        multiprocessing.Process(target=watch, args=arguments, daemon=True).start()
        print(f"{'':54} {'statuses':16} {'all':>6} {'health':>7} {'1 token':>7} {'GB':>5}")
        for name, case in CASES.items():
            if not re.search(options.only, name):
                continue
            variants = [case(random.Random(f"{name} {n}")) for n in range(AT_ONCE)]
            for route in variants[0]:
                # A salt of its own keeps each request from finding another's work in a cache.
                bodies = [encoded(own[route], f"{route} {n}") for n, own in enumerate(variants)]
                worst[:], started = [0, 0, 0], time.perf_counter()
                with ThreadPoolExecutor(AT_ONCE) as pool:
                    statuses = Counter(pool.map(send, [server.url + route] * AT_ONCE, bodies))
                seconds = time.perf_counter() - started
                time.sleep(0.5)  # A probe may still be waiting.
                health, one_token, memory = worst
                miss = health > TARGETS[0] or one_token > TARGETS[1] or max(statuses) >= 500
                missed += miss
                print(
                    f"{name:27} {route:26} {' '.join(f'{n}x{s}' for s, n in statuses.items()):16} "
                    f"{seconds:6.1f} {health:7.3f} {one_token:7.2f} {memory / 1e9:5.2f}",
                    "MISSED" if miss else "",
                    flush=True,
                )
    sys.exit(f"{missed} missed a target" if missed else 0)


if __name__ == "__main__":
    main()
