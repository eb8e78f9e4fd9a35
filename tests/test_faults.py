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


def test_a_pause_of_the_whole_machine_is_no_stall(hermes_model):
    with Server(hermes_model, "--stall-timeout", "2") as server, server.endless(n=8) as lines:
        engine = server.engine
        engine.suspend()
        time.sleep(0.3)  # The server reads all that the engine has sent.
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        server.process.send_signal(signal.SIGCONT)
        time.sleep(0.3)
        engine.resume()
        assert server.chat(messages=[user("Hi")], max_tokens=1)["choices"]
        assert "error" not in "".join(itertools.islice(lines, 100))


# After some CUDA errors, every later call fails. Here a pass of 77 rows is such an error.
STICKY = """
import sys
if "scheduler.process" in sys.orig_argv:
    from runtime.model import Model
    forward = Model.forward
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    def forward_or_break(model, spans):
        if len(spans[0].tokens) == 77:
            model.forward = model.wait = fail
            fail()
        return forward(model, spans)
    Model.forward = forward_or_break
"""


def test_a_device_that_stays_broken_fails_health_and_the_server_exits(hermes_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STICKY)
    with Server(hermes_model, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.post("/v1/completions", prompt=[5] * 77).status_code == 503
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(30) == 1
        assert "illegal memory access" in server.log


def test_ctrl_c_says_what_it_waits_for_and_a_second_ends_the_streams(hermes_model):
    with Server(hermes_model, "--kv-cache-memory", "1G") as server:
        uploading = socket.create_connection(("127.0.0.1", server.port))
        uploading.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        with uploading, server.endless(n=64) as lines:
            server.process.send_signal(signal.SIGINT)
            wait_for(lambda: "25 seconds for 2 open requests" in server.log)
            server.process.send_signal(signal.SIGINT)
            assert "shutting down" in last_event(lines)["error"]["message"]
            assert server.process.wait(15) == 0
        assert "Traceback" not in server.log


def test_the_tuned_kernels_serve_without_a_usable_cache(hermes_model, tmp_path):
    env = {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }

    def start():
        with Server(hermes_model, env=env) as server:
            assert server.say("Hello.").content == "Hello."
            assert server.metric("model_info", path="tuned")
            return "cache cannot be used" in server.log

    assert not start()
    for file in tmp_path.rglob("*.nb[ic]"):
        file.write_bytes(file.read_bytes()[:100])
    assert start()
    assert all(file.stat().st_size != 100 for file in tmp_path.rglob("*.nbi"))
    (tmp_path / "file").touch()  # Nobody, not even root, can make a folder under a file.
    env["NUMBA_CACHE_DIR"] = str(tmp_path / "file/cache")
    assert start()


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
