"""What a long history costs the HTTP process on each turn, alone and with 32 agents at once.

The model's own tokenizer and template serve a tiny random network, so that 100,000 tokens fit.

python -m benchmarks.histories [MODEL]
"""

import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.client import post, user
from benchmarks.race import passage
from server.download import locate
from tests.serving import Server, function

CHAT = "/v1/chat/completions"
TOKENS, AGENTS = 100_000, 32
TOOLS = [
    function(f"tool_{n}", {f"key_{k}": {"type": "string"} for k in range(5)}, description="A tool.")
    for n in range(20)
]
TINY = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 131_072,
}


def tiny_copy(model, folder):
    source = locate(model).folder
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True
    )
    size = json.loads((source / "config.json").read_text())["vocab_size"]
    (folder / "config.json").write_text(json.dumps(TINY | {"vocab_size": size}))


def one_round(rng, characters):
    arguments = json.dumps({"key_0": f"src/file_{rng.randrange(100)}.py"})
    call = {
        "id": f"call_{rng.getrandbits(60)}",
        "function": {"name": "tool_0", "arguments": arguments},
    }
    return [
        {"role": "assistant", "content": "Let me look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": passage(rng, characters)},
    ]


def turn(url, messages):
    return post(url, CHAT, messages=messages, tools=TOOLS, max_tokens=1)["usage"]


def history(server, rng, characters):
    messages = [user("Fix the bug.")]
    while server.ok("/tokenize", messages=messages, tools=TOOLS)["count"] < TOKENS:
        messages += [m for _ in range(20_000 // characters) for m in one_round(rng, characters)]
    turn(server.url, messages)
    return messages


def timed(call, *arguments):
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def main():
    model, rng = (sys.argv[1:] or ["ibm-granite/granite-4.0-350m"])[0], random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        tiny_copy(model, Path(folder))
        with Server(folder, "--random-weights") as server:
            process = psutil.Process(server.process.pid)
            for characters in (500, 2000):
                messages, before, usages = history(server, rng, characters), process.cpu_times(), []
                for _ in range(20):
                    messages += one_round(rng, characters)
                    usages.append(turn(server.url, messages))
                seconds = (sum(process.cpu_times()[:2]) - sum(before[:2])) / len(usages)
                tokens = statistics.mean(usage["prompt_tokens"] for usage in usages)
                print(
                    f"{len(messages)} messages, {tokens:,.0f} tokens: {seconds * 1e3:.0f} ms of CPU"
                )
            with ThreadPoolExecutor(AGENTS) as pool:
                agents = [
                    pool.submit(turn, server.url, messages + one_round(rng, 2000))
                    for _ in range(AGENTS)
                ]
                waits = []
                while not all(agent.done() for agent in agents):
                    waits.append(
                        (timed(server.http.get, "/health"), timed(turn, server.url, [user("Hi")]))
                    )
            health, hello = map(max, zip(*waits, strict=True))
            print(f"beside {AGENTS} such turns: health {health:.2f} s, a greeting {hello:.2f} s")


if __name__ == "__main__":
    main()
