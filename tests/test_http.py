"""Ordinary clients that speak HTTP in less usual ways, and connections that say nothing."""

import gzip
import json
import shutil
import socket
import subprocess
import time
import zlib

import pytest

from server import limits
from tests.serving import HERMES_CALL, Server, lowered, user

CHAT = "/v1/chat/completions"
HELLO = json.dumps({"messages": [user("Hi")], "max_tokens": 1}).encode()
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
START = b"POST %s HTTP/1.1\r\nHost: localhost\r\n" % CHAT.encode()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def read_reply(stream):
    status, length = int(stream.readline().split()[1]), 0
    while (line := stream.readline().lower()) != b"\r\n":
        length = int(line.split()[1]) if line.startswith(b"content-length") else length
    return status, stream.read(length)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("packet", [7, 10_000])
def test_an_offer_of_http2_is_declined_and_the_body_is_kept(server, chunked, packet):
    framing = b"Content-Length: %d\r\n\r\n%s" % (len(HELLO), HELLO)
    if chunked:
        framing = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(HELLO), HELLO)
    request = START + UPGRADE + framing
    with connect(server) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = client.makefile("rb")
        for _ in range(2):
            for start in range(0, len(request), packet):
                client.sendall(request[start : start + packet])
            status, body = read_reply(replies)
            assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 1)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_offering_http2(server):
    command = ["curl", "-s", "--noproxy", "*", "--http2", server.url + CHAT, "-d", HELLO]
    assert json.loads(subprocess.run(command, capture_output=True).stdout)["choices"]


@pytest.mark.parametrize(
    ("encoding", "body", "status", "named"),
    [
        ("gzip", gzip.compress(HELLO), 200, "choices"),
        ("Deflate", zlib.compress(HELLO), 200, "choices"),
        ("gzip", HELLO, 400, "not valid gzip"),
        ("gzip", gzip.compress(HELLO)[:-9], 400, "whole gzip"),
        ("gzip", gzip.compress(b" " * (limits.BODY_BYTES + 1)), 413, "larger than"),
        ("zstd", HELLO, 415, "zstd"),
        ("", gzip.compress(HELLO), 400, "Content-Encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compressed_bodies(server, encoding, body, status, named):
    response = server.http.post(CHAT, content=body, headers={"Content-Encoding": encoding})
    assert (response.status_code, named in response.text) == (status, True)


def test_headers_without_end_are_refused(server):
    with connect(server) as client, pytest.raises(OSError):
        client.sendall(START)
        for _ in range(100_000):
            client.sendall(b"X-More: " + b"a" * 1000 + b"\r\n")
    assert "headers are larger" in server.log
    for size, status in ((limits.HEAD_BYTES - 999, 200), (limits.HEAD_BYTES, 400)):
        assert server.http.get("/health", headers={"X-More": "a" * size}).status_code == status


def test_a_number_too_large_for_a_float_leaves_messages_as_it_was_written(server):
    call = HERMES_CALL.replace('"city": "Oslo"', '"big": 1e999, "fine": 0.10000000000000000001')
    tool = {"name": "weather", "input_schema": {"additionalProperties": {"type": "number"}}}
    request = server.dictate(
        call, tools=[{"function": {"name": "weather", "parameters": tool["input_schema"]}}]
    )
    text = server.post("/v1/messages", messages=request["messages"], tools=[tool]).text
    assert '"input":{"big": 1e999, "fine": 0.10000000000000000001}' in text


@pytest.fixture(scope="module")
def impatient(hermes_model, tmp_path_factory):
    env = lowered(
        tmp_path_factory.mktemp("site"), HEAD_SECONDS=1, BODY_SECONDS=3, HELD_BODY_BYTES=500_000
    )
    with Server(hermes_model, env=env) as running:
        yield running


@pytest.mark.parametrize("sent", [b"", b"POST /v1", START, b"GET /health HTTP/1.1\r\n\r\n"])
def test_a_connection_that_never_finishes_a_head_is_closed(impatient, sent):
    with connect(impatient) as client:
        client.sendall(sent)
        if sent.startswith(b"GET"):
            assert read_reply(client.makefile("rb"))[0] == 200
            client.sendall(b"\r\n")
        assert client.recv(100) == b""


def test_a_slow_body_or_reply_is_no_silent_connection(impatient):
    with connect(impatient) as client, connect(impatient) as silent:
        client.sendall(START + b"Content-Length: %d\r\n\r\n" % len(HELLO))
        assert silent.recv(100) == b""
        client.sendall(HELLO)
        assert read_reply(client.makefile("rb"))[0] == 200


def test_a_body_that_never_ends_is_refused_and_meanwhile_holds_up_only_large_ones(impatient):
    large = {"messages": [user("Hi")], "max_tokens": 1, "extra": "a" * 200_000}
    with connect(impatient) as client:
        client.sendall(START + b"Content-Length: 999999\r\n\r\n" + b" " * 400_000)
        time.sleep(0.5)  # Whichever body passes the limit is refused, so this one must be in.
        assert impatient.post(CHAT, **large).status_code == 429
        assert impatient.http.post(CHAT, content=HELLO).status_code == 200
        assert read_reply(client.makefile("rb"))[0] == 408
    assert impatient.post(CHAT, **large).status_code == 200
