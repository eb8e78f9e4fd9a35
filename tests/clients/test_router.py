"""Two replicas behind a real SMG router."""

import contextlib
import os
import random
import socket
import subprocess

import httpx
import openai
import pytest

from tests.clients.conftest import QUIET
from tests.serving import TOOLS, Server, user, wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.fixture
def replicas(agent_model):
    flags = "--served-model-name", "local"
    with Server(agent_model, *flags) as first, Server(agent_model, *flags) as second:
        yield first, second


@contextlib.contextmanager
def router(clients, replicas, policy):
    port = free_port()
    addresses = (
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    )
    command = [
        clients / "bin/smg",
        "launch",
        *addresses,
        "--disable-tokenizer-autoload",
        "--policy",
        policy,
        "--worker-urls",
        *(r.url for r in replicas),
    ]

    def ready():
        with contextlib.suppress(httpx.HTTPError):
            workers = httpx.get(f"http://127.0.0.1:{port}/workers").json()["workers"]
            return sum(worker["is_healthy"] for worker in workers) == len(replicas)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | QUIET) as process:
        try:
            wait_for(ready)
            yield openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0
            )
        finally:
            process.kill()


def streamed(client, messages):
    with client.chat.completions.stream(
        model="local", messages=messages, tools=TOOLS, stream_options={"include_usage": True}
    ) as events:
        return events.get_final_completion()


def test_calls_and_reasoning_survive_the_router_and_a_dead_replica(clients, replicas):
    with router(clients, replicas, "cache_aware") as client:
        turn = streamed(client, [user("Weather?")]).choices[0].message
        assert (turn.reasoning, turn.tool_calls[0].function.name) == ("Let me see.", "weather")
        history = [
            user("Weather?"),
            turn.model_dump(),
            {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "4"},
        ]
        direct = replicas[0].ok("/tokenize", messages=history, tools=TOOLS)["count"]
        assert streamed(client, history).usage.prompt_tokens == direct
        max(replicas, key=lambda replica: replica.metric("requests_total")).process.kill()
        for number in range(6):
            assert (
                streamed(client, [user(f"Weather? {number}")]).choices[0].finish_reason
                == "tool_calls"
            )


def test_cache_aware_routing_beats_round_robin(clients, replicas):
    cached = {}
    for policy in ("cache_aware", "round_robin"):
        rng = random.Random(policy)
        histories, cached[policy] = [[] for _ in range(5)], 0
        with router(clients, replicas, policy) as client:
            for messages in histories * 4:
                messages += [
                    user(rng.randbytes(300 if messages else 700).hex()),
                    {"role": "assistant", "content": "Yes."},
                ]
                cached[policy] += streamed(
                    client, messages[:-1]
                ).usage.prompt_tokens_details.cached_tokens
    print(cached)
    assert cached["cache_aware"] > cached["round_robin"]
