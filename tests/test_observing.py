"""What an operator sees: logs, metrics, the banner and `reins top`."""

import json
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.checkpoints import POISON, byte_tokenizer, save_tokenizer
from tests.families import make_config, save_random
from tests.serving import REINS, Server, answer, free_port, function, user, wait_for

CHAT = "/v1/chat/completions"
HELLO = {"messages": [user("Hi")], "max_tokens": 1}
SECRET = "hunter2"
REFUSALS = [
    (CHAT, {"messages": [user(SECRET * 2000)]}, "context_length_exceeded", "8192 tokens"),
    (CHAT, {"messages": [{"role": SECRET}]}, "invalid_request", "`messages`"),
    (CHAT, {"messages": [user([{"type": SECRET}])]}, "invalid_request", "content of type"),
    (CHAT, HELLO | {"logit_bias": {SECRET: 1}}, "invalid_request", "`logit_bias`"),
    (CHAT, HELLO | {"tools": [function(SECRET)] * 2}, "invalid_request", "one name"),
    (CHAT, HELLO | {"tools": [function(f"{SECRET} {SECRET}")]}, "invalid_request", "the name"),
    (
        CHAT,
        HELLO | {"tools": [function(SECRET, {SECRET: 7}, strict=True)]},
        "invalid_request",
        "schema",
    ),
    (
        CHAT,
        HELLO | {"response_format": answer({"const": SECRET * 9999})},
        "invalid_request",
        "more than",
    ),
    (CHAT, {SECRET: json.loads("[" * 70 + "]" * 70)}, "invalid_request", "nested"),
    (
        "/v1/responses",
        {"input": "a", "previous_response_id": SECRET},
        "previous_response_not_found",
        "Response",
    ),
    (f"/{SECRET}", {}, "not_found", "Not Found"),
]


@pytest.fixture(scope="module")
def watched(hermes_model):
    flags = "--log-format", "json", "--api-key", "first", "--kv-cache-memory", "200M"
    with Server(hermes_model, *flags, key="first") as running:
        yield running


def records(server):
    """Every line but the banner's, which goes to standard output."""
    lines = re.sub(r"Reins is serving.*?curl [^\n]*\n", "", server.log, flags=re.DOTALL)
    return [json.loads(line) for line in lines.splitlines()]


@pytest.mark.parametrize(("path", "body", "reason", "detail"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_is_logged_and_counted_without_the_requests_text(
    watched, path, body, reason, detail
):
    before = watched.metric("refusals_total", reason=reason)
    status = watched.post(path, **body).status_code
    record = records(watched)[-1]
    assert (record["message"], record["status"], record["reason"]) == ("refused", status, reason)
    assert detail in record["detail"]
    assert watched.metric("refusals_total", reason=reason) == before + 1
    assert SECRET not in watched.log


def test_a_wrong_key_is_logged_and_counted(watched):
    watched.http.get("/v1/models", headers={"Authorization": f"Bearer {SECRET}"})
    assert records(watched)[-1]["reason"] == "invalid_api_key"
    assert watched.metric("refusals_total", reason="invalid_api_key") == 1
    assert SECRET not in watched.log


def test_the_engines_own_lines_are_json_too(watched):
    assert watched.post(CHAT, messages=[user(POISON)]).status_code == 500
    assert any("NaN" in record.get("exception", "") for record in records(watched))


def test_the_root_says_what_this_is(watched):
    about = watched.http.get("/").json()
    assert (about["name"], about["base_url"]) == ("Reins", f"{watched.url}/v1")


def test_the_banner_and_metrics_say_how_the_model_is_served(server, tmp_path):
    assert "path     tuned\n" in server.log
    assert server.metric(
        "model_info",
        path="tuned",
        graphs="false",
        thinks="on request",
        context_cut_by_memory="false",
    )
    save_random(make_config("gemma2"), tmp_path)
    save_tokenizer(
        tmp_path,
        byte_tokenizer(["<think>", "</think>"]),
        "{% for m in messages %}{{ m.content }}{% endfor %}",
    )
    for dtype, path in (("float32", "stock"), ("float16", "plain")):
        with Server(tmp_path, "--dtype", dtype, "--kv-cache-memory", "128K") as other:
            assert all(
                part in other.log
                for part in (f"path     {path}", "thinks   no", "cut by memory from 1,024")
            )
            assert other.metric("model_info", path=path, thinks="no", context_cut_by_memory="true")


# Each pass waits for a file, so that a test can look at a prefill that is half done.
GATED = """
import os, sys, time
if "scheduler.process" in sys.orig_argv:
    from runtime.model import Model
    forward = Model.forward
    def gated(model, spans):
        while spans[0].start > 1000 and not os.path.exists({gate!r}):
            time.sleep(0.02)
        return forward(model, spans)
    Model.forward = gated
"""


def test_a_long_prefill_is_logged_and_top_shows_it_and_outlives_a_restart(hermes_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GATED.format(gate=str(tmp_path / "open")))
    flags, env = ("--port", str(free_port())), {"PYTHONPATH": str(tmp_path)}
    with tempfile.NamedTemporaryFile() as screen:

        def shown():
            return Path(screen.name).read_text()

        with Server(hermes_model, *flags, env=env) as server:
            command = [REINS, "top", "--interval", "0.1", "--url", server.url]
            top = subprocess.Popen(
                command,
                stdout=screen,
                env={"FORCE_COLOR": "1", "COLUMNS": "120", "LANG": "C.UTF-8"},
            )
            with server.endless(messages=[user("a" * 3000)], max_tokens=1):
                wait_for(
                    lambda: re.search(r"waiting for its prefill.* prompt_tokens=30\d\d", server.log)
                )
                wait_for(lambda: re.search(r"prefill.*1,\d{3} of 3,0\d\d tokens", shown()))
        try:
            wait_for(lambda: "Waiting for the server" in shown())
            with Server(hermes_model, *flags) as server:
                server.post(CHAT)
                wait_for(lambda: "refusals: invalid_request" in shown())
        finally:
            top.send_signal(signal.SIGINT)
        assert top.wait(30) == 0
