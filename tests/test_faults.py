"""A full queue, a dead or stalled engine, signals, and clients that stop reading."""

import contextlib
import itertools
import json
import signal
import socket
import time

import psutil
import pytest

from tests.serving import Server, user, wait_for

CHAT = "/v1/chat/completions"


def last_event(lines):
    return json.loads([line for line in lines if line.startswith("data: {")][-1][6:])


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("harm", "reason"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "not answered")]
)
def test_a_lost_engine_fails_requests_and_health_and_the_server_exits(hermes_model, harm, reason):
    with Server(hermes_model, "--stall-timeout", "2") as server:
        engine = server.engine
        with server.endless(n=8) as lines:
            engine.send_signal(harm)
            assert reason in last_event(lines)["error"]["message"]
        assert server.http.get("/health").status_code == 503
        assert server.post(CHAT, messages=[user("Hi")]).status_code == 503
        assert server.process.wait(30) == 1
        assert is_gone(engine)


def test_health_checks_find_an_engine_that_stalls_while_idle(hermes_model):
    with Server(hermes_model, "--stall-timeout", "1") as server:
        assert server.http.get("/health").status_code == 200
        time.sleep(1.5)
        server.engine.suspend()
        assert server.http.get("/health").status_code == 200
        wait_for(lambda: server.http.get("/health").status_code == 503)


def test_a_killed_server_leaves_no_engine(hermes_model):
    with Server(hermes_model) as server, server.endless(n=8):
        engine = server.engine
        server.process.kill()
        assert wait_for(lambda: is_gone(engine))


def test_sigterm_lets_requests_finish_within_the_grace_period(hermes_model):
    with Server(hermes_model, "--grace-period", "4", "--kv-cache-memory", "1G") as server:
        engine = server.engine
        with server.endless(max_tokens=20) as short, server.endless(n=64) as long:
            server.process.terminate()
            engine.terminate()  # as a supervisor would
            assert last_event(short)["choices"][0]["finish_reason"] == "length"
            assert "shutting down" in last_event(long)["error"]["message"]
        assert server.process.wait(30) == 0
        assert is_gone(engine)
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def small(hermes_model):
    flags = (
        "--max-queue",
        "3",
        "--keep-alive",
        "0.05",
        "--log-format",
        "json",
        "--kv-cache-memory",
        "20M",
    )
    with Server(hermes_model, *flags) as running:
        yield running


@contextlib.contextmanager
def paused(server):
    server.engine.suspend()
    try:
        yield
    finally:
        server.engine.resume()


def test_a_full_queue_is_a_429(small):
    with small.endless(), paused(small):
        response = small.post(CHAT, messages=[user("Hi")], n=4)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert small.chat(messages=[user("Hi")], max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("path", "empty"),
    [
        (CHAT, '"delta":{}'),
        ("/v1/responses", "response.in_progress"),
        ("/v1/messages", "ping"),
        ("/v1/completions", '"text":""'),
    ],
)
def test_a_silent_stream_is_kept_alive_with_real_events(small, path, empty):
    text = {"prompt" if path == "/v1/completions" else "input": "Hi"}
    with small.endless(path, **text, max_tokens=9999) as lines, paused(small):
        events = (line for line in lines if line.startswith("data: ") and empty in line)
        assert len(list(itertools.islice(events, 5))) == 5


def test_a_client_that_stops_reading_loses_its_request(hermes_model):
    body = {"messages": [user("Hi")], "stream": True, "ignore_eos": True, "top_logprobs": 20}
    text = json.dumps(body).encode()
    with Server(hermes_model, "--no-drafts") as server, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(
            b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
            % (CHAT.encode(), len(text), text)
        )
        wait_for(lambda: server.metric("requests_total"), 120)
        assert server.metric("requests_total", outcome="error") == 1
        assert server.metric("generated_tokens_total") < 8000
        assert server.load()["num_used_tokens"] == 0
        assert "Traceback" not in server.log


def test_logs_as_json(small):
    reply = small.chat(messages=[user("Hi")], max_tokens=2)
    (line,) = [line for line in small.log.splitlines() if reply["id"] in line]
    assert json.loads(line)["completion_tokens"] == 2
