"""Peak resident memory of a server, after loading and after a crowd. It needs Linux.

python -m benchmarks.memory MODEL [--requests 200] [--cache-mib 1024]
"""

import argparse
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.client import downloaded, post, user
from benchmarks.race import passage
from tests.serving import Server


def peak_bytes(server):
    """The sum of each process's own peak."""
    texts = (Path(f"/proc/{own.pid}/status").read_text() for own in (server.process, server.engine))
    return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) << 10 for text in texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--cache-mib", type=int, default=1024)
    args = parser.parse_args()
    is_file = Path(args.model).is_file()
    files = [Path(args.model)] if is_file else downloaded(args.model).glob("model*.safetensors")
    weights = sum(file.stat().st_size for file in files)
    cache = args.cache_mib << 20
    with Server(args.model, "--kv-cache-memory", f"{args.cache_mib}M") as server:
        loaded = peak_bytes(server)

        def ask(seed):
            messages = [user(passage(random.Random(seed), 200))]
            return post(server.url, "/v1/chat/completions", messages=messages, max_tokens=16)

        with ThreadPoolExecutor(args.requests) as pool:
            answered = sum("choices" in reply for reply in pool.map(ask, range(args.requests)))
        peak = peak_bytes(server)
    print(f"weights {weights / 1e9:.2f} GB, cache {cache / 1e9:.2f} GB")
    print(f"peak once loaded: weights + {(loaded - weights) / 1e9:.2f} GB")
    print(
        f"peak after {answered} replies: weights + cache + {(peak - weights - cache) / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
