"""Mixed traffic at ten times the KV capacity. SOAK_SECONDS=1200 gives the long run."""

import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from tests.checkpoints import POISON
from tests.serving import HERMES_CALL, TOOLS, Server, user, wait_for
from tests.test_dialects import CLAUDE_TOOLS, FLAT_TOOLS

SECONDS = float(os.environ.get("SOAK_SECONDS", 60))
CONTEXT = 3200  # tokens, which is also about all that the cache holds
CLIENTS = 32  # each with over 1,000 tokens in flight
BAD = [
    b"{",
    b'{"messages": 1}',
    json.dumps({"messages": [user("a" * CONTEXT)]}).encode(),
    b'{"top_p": NaN}',
]


def one_request(server, rng):
    secret = f"{rng.getrandbits(200):x}"
    kind = rng.choice(["chat", "call", "json", "responses", "messages", "leave", "bad", "nan"])
    salt = {"cache_salt": rng.choice("ab"), "temperature": rng.choice([0, 0.7])}
    call = HERMES_CALL.replace("Oslo", secret)
    if kind == "chat":
        assert server.say(f"<think>{secret}</think>{secret}é", **salt).content == f"{secret}é"
    elif kind == "call":
        assert server.say(call, tools=TOOLS, **salt).calls == [("weather", {"city": secret})]
    elif kind == "json":
        shape = {"type": "json_schema", "json_schema": {"schema": {"required": [secret]}}}
        assert json.loads(
            server.say(f'{{"{secret}": 1}}', response_format=shape, **salt).content
        ) == {secret: 1}
    elif kind == "responses":
        reply = server.events(
            "/v1/responses", input=server.dictate(call)["messages"], tools=FLAT_TOOLS, **salt
        )[-1]["response"]
        assert [json.loads(item["arguments"]) for item in reply["output"]] == [{"city": secret}]
        assert server.http.delete(f"/v1/responses/{reply['id']}").status_code == 200
    elif kind == "messages":
        reply = server.ok("/v1/messages", **server.dictate(call), tools=CLAUDE_TOOLS, **salt)
        assert [block["input"] for block in reply["content"]] == [{"city": secret}]
    elif kind == "leave":
        body = server.dictate(secret * 9, stream=rng.random() < 0.5, n=rng.randint(1, 3))
        try:
            with server.http.stream(
                "POST", "/v1/chat/completions", json=body, timeout=rng.uniform(0.05, 3)
            ) as response:
                assert response.status_code == 200
                list(zip(range(rng.randint(1, 30)), response.iter_lines(), strict=False))
        except httpx.TimeoutException:
            pass
    elif kind == "bad":
        assert server.http.post("/v1/chat/completions", content=rng.choice(BAD)).status_code == 400
    else:
        assert "NaN" in server.post("/v1/chat/completions", messages=[user(secret + POISON)]).text
    return kind


def test_soak(hermes_model):
    with Server(
        hermes_model,
        "--format",
        "hermes",
        "--kv-cache-memory",
        "7M",
        "--max-model-len",
        str(CONTEXT),
    ) as server:
        assert 10 * server.load()["max_total_num_tokens"] <= CLIENTS * 1100
        processes, deadline = (
            [psutil.Process(server.process.pid), server.engine],
            time.monotonic() + SECONDS,
        )

        def client(seed):
            rng, done = random.Random(seed), Counter()
            while time.monotonic() < deadline:
                done[one_request(server, rng)] += 1
            return done

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients, memory = [pool.submit(client, seed) for seed in range(CLIENTS)], []
            for _ in range(10):
                time.sleep(SECONDS / 10)
                memory.append(sum(process.memory_info().rss for process in processes) >> 20)
        done = sum((each.result() for each in clients), Counter())
        assert len(done) == 8
        wait_for(
            lambda: server.load()["num_running_reqs"] == server.load()["num_waiting_reqs"] == 0
        )
        assert server.load()["num_used_tokens"] == 0
        assert server.metric("preemptions_total") > 0
        assert (
            server.log.count("Traceback") == server.log.count("FloatingPointError:") == done["nan"]
        )
        print(
            f"\n{done.total()} rounds {dict(done)}; {server.metric('preemptions_total'):.0f} preemptions"
        )
        print("resident MiB at each tenth:", *memory)
