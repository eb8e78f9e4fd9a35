"""One client's heavy work, beside another's light work. Nothing here is timed: the heavy work
never ends, so the light work can finish only if it does not wait.
"""

import contextlib
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.checkpoints import TEMPLATE, Scripted
from tests.serving import Server, function, lowered, user, wait_for

CHAT = "/v1/chat/completions"
HELLO = {"messages": [user("Hi")], "max_tokens": 1}
SECOND_KEY = {"Authorization": "Bearer second"}
# It renders for hours if it is asked to, and takes some time if it is asked for that.
SLOW_TEMPLATE = (
    "{% for a in range(rounds | default(0)) %}{% for b in range(100000) %}"
    "{% if messages[0].role == 'nobody' %}{% endif %}{% endfor %}{% endfor %}" + TEMPLATE
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    model = Scripted(tmp_path_factory.mktemp("shared"), template=SLOW_TEMPLATE)
    env = lowered(tmp_path_factory.mktemp("site"), STORED_RESPONSE_BYTES=1_000_000)
    flags = "--api-key", "first,second", "--kv-cache-memory", "2G", "--max-queue", "160"
    with Server(model, *flags, key="first", env=env) as running:
        yield running


@contextlib.contextmanager
def rendering_for_ever(server, count):
    body = json.dumps(HELLO | {"chat_template_kwargs": {"rounds": 100_000}}).encode()
    head = b"POST %s HTTP/1.1\r\nx-api-key: first\r\nContent-Length: %d\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            client.sendall(head % (CHAT.encode(), len(body)) + body)
        yield


def is_idle(process):
    before = sum(process.cpu_times()[:2])
    time.sleep(0.3)
    return sum(process.cpu_times()[:2]) - before < 0.03


def test_light_requests_pass_heavy_ones_whose_work_stops_when_they_hang_up(shared):
    process, gone = psutil.Process(shared.process.pid), shared.metric("refusals_total")
    with rendering_for_ever(shared, 12):
        wait_for(lambda: not is_idle(process))
        for _ in range(5):
            assert shared.http.get("/health").status_code == 200
            assert shared.chat(**HELLO, extra="a" * 1000)["usage"]["completion_tokens"] == 1
    wait_for(lambda: shared.metric("refusals_total", reason="disconnected") == gone + 12)
    wait_for(lambda: is_idle(process))
    assert shared.chat(**HELLO, chat_template_kwargs={"rounds": 8})["choices"]


def test_a_second_ctrl_c_answers_those_that_are_still_being_prepared(tmp_path):
    with Server(Scripted(tmp_path, template=SLOW_TEMPLATE)) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.post, CHAT, **HELLO, chat_template_kwargs={"rounds": 100_000})
        wait_for(lambda: not is_idle(psutil.Process(server.process.pid)))
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "1 open request" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert (reply.result().status_code, server.process.wait(30)) == (503, 0)


def test_work_without_end_is_refused_at_the_limit(tmp_path):
    env = lowered(tmp_path, PREPARATION_SECONDS=1)
    with Server(Scripted(tmp_path, template=SLOW_TEMPLATE), env=env) as server:
        response = server.post(CHAT, **HELLO, chat_template_kwargs={"rounds": 100_000})
        assert (response.status_code, "seconds to prepare" in response.text) == (400, True)
        wait_for(lambda: is_idle(psutil.Process(server.process.pid)))


def test_many_choices_make_room_for_other_requests_and_other_keys(shared):
    with contextlib.ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(shared.endless(n=128))
            wait_for(lambda: shared.load()["num_running_reqs"] == 128)
        finished = shared.metric("requests_total")
        assert shared.post(CHAT, **HELLO, n=30).status_code == 429
        assert shared.chat(**HELLO)["choices"]
        others = shared.http.post(
            CHAT, json=HELLO | {"n": 100, "max_tokens": 3}, headers=SECOND_KEY
        )
        assert len(others.json()["choices"]) == 100
        assert shared.metric("requests_total") == finished + 2
    wait_for(lambda: shared.load()["num_used_tokens"] == 0)


def test_one_keys_responses_do_not_evict_anothers_and_a_chain_is_charged_once(shared):
    def create(headers=None, **body):
        body = {"input": "a", "max_output_tokens": 1} | body
        return shared.http.post("/v1/responses", json=body, headers=headers).json()["id"]

    def is_kept(response_id, headers=None):
        return shared.http.get(f"/v1/responses/{response_id}", headers=headers).is_success

    theirs, chain = create(SECOND_KEY), [create()]
    for _ in range(185):
        chain.append(create(previous_response_id=chain[-1]))
    assert is_kept(chain[0])
    for _ in range(12):
        create(metadata=dict.fromkeys(map(str, range(100)), "a" * 1000))
    assert not is_kept(chain[1])
    assert is_kept(theirs, SECOND_KEY)


COUNTING = """
from parsers.grammar import reply
build = reply.reply_grammar
reply.reply_grammar = lambda *given: print("built a grammar", flush=True) or build(*given)
"""


def test_two_large_sets_of_tools_are_each_built_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(COUNTING)
    template = "{% if tools and tools | length < 9 %}{{ tools | tojson }}{% endif %}" + TEMPLATE
    model = Scripted(tmp_path, template=template)
    sets = [
        [function(f"{side}{n}", {f"{side}{n}": {"pattern": f"{n}"}}) for n in range(300)]
        for side in "ab"
    ]
    with Server(model, "--format", "hermes", env={"PYTHONPATH": str(tmp_path)}) as server:
        for tools in sets * 3:
            assert server.chat(**HELLO, tools=tools)["choices"]
        assert server.log.count("built a grammar") == 2
