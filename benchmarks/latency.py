"""Fairness and the cost of each dialect, against a running server.

python -m benchmarks.latency [URL]
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.client import URL, post, request, user
from benchmarks.race import passage

CHAT = "/v1/chat/completions"
STORY = {"messages": [user("Write a long story.")], "stream": True, "ignore_eos": True}


def longest_gap(url, other):
    """The longest wait of a running stream while `other` runs."""
    times, story = [], STORY | {"min_tokens": 4000}  # an ignored end token would show no text
    with ThreadPoolExecutor(1) as pool, request(url, CHAT, story) as stream:
        events = (line for line in stream if line.startswith(b"data"))
        for _ in range(10):
            next(events)
        job = pool.submit(other)
        while not job.done():
            next(events)
            times.append(time.perf_counter())
        return max(b - a for a, b in pairwise(times)), job.result()


def long_prompt(url):
    text = passage(random.Random(), 40_000)
    tokens = post(url, "/tokenize", prompt=text)["tokens"][:6000]
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(post, url, "/v1/completions", prompt=tokens, max_tokens=1)
        time.sleep(2)
        started = time.perf_counter()
        post(url, CHAT, messages=[user(f"What is {random.random()}?")], max_tokens=1)
        return time.perf_counter() - started, long.done()


def dialect_rates(url, rounds=5, tokens=64):
    common = {
        "stream": True,
        "ignore_eos": True,
        "temperature": 0,
        "max_tokens": tokens,
        "max_output_tokens": tokens,
    }
    rates = {CHAT: [], "/v1/responses": [], "/v1/messages": []}
    for _ in range(rounds):
        for path, own in rates.items():
            body = common | {
                "messages": STORY["messages"],
                "input": STORY["messages"],
                "cache_salt": str(random.random()),
            }
            started = time.perf_counter()
            with request(url, path, body) as stream:
                stream.read()
            own.append(tokens / (time.perf_counter() - started))
    return {path: statistics.median(own) for path, own in rates.items()}


def main():
    url = (sys.argv[1:] or [URL])[0]
    gap, (short, overtaken) = longest_gap(url, lambda: long_prompt(url))
    print(
        f"while 6,000 tokens are read: longest gap {gap:.3f} s;",
        f"a short prompt is answered in {short:.2f} s",
        "(after it)" * overtaken,
    )
    history = [user(passage(random.Random(n), 5000)) for n in range(200)]
    gap, count = longest_gap(url, lambda: post(url, "/tokenize", messages=history)["count"])
    print(f"while 1 MB ({count:,} tokens) is rendered and tokenised: longest gap {gap:.3f} s")
    print(*(f"{path} {rate:.1f} tokens/s" for path, rate in dialect_rates(url).items()), sep=", ")


if __name__ == "__main__":
    main()
