"""Whole agents on a trained model. A single refusal would end such a session for good."""

import json
import os
from pathlib import Path

import pytest

from tests.clients.conftest import output
from tests.clients.relay import Relay
from tests.serving import Server

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def granite(clients):
    with Server("ibm-granite/granite-4.0-350m") as running:
        yield running


@pytest.fixture
def relay(granite):
    with Relay(granite.url) as running:
        yield running


def test_an_mcp_agent_that_is_sent_a_picture(clients, relay):
    answer = output(clients / "bin/python", HERE / "mcp_agent.py", relay.url)
    assert relay.refusals == []
    assert "bicycle" in " ".join(answer)
    assert "data:image/png" in relay.exchanges[-1].body
    assert json.loads(relay.exchanges[-1].reply)["adjustments"][0]["kind"] == "placeholder"


def claude_code(clients, relay, folder, task, *flags):
    """It has a home of its own, and without `flags` it may change nothing."""
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "ANTHROPIC_BASE_URL": relay.url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_AUTOUPDATER": "1",
        "CLAUDE_CODE_EXTRA_BODY": json.dumps({"temperature": 0}),
    }
    command = [clients / "node_modules/.bin/claude", "-p", task, "--max-turns", "6"]
    command += ["--permission-mode", "dontAsk", *flags]
    return " ".join(output(*command, env=environment, cwd=folder, timeout=900))


def test_claude_code_reads_a_file(clients, relay, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("The door code is 4711.\n")
    answer = claude_code(clients, relay, tmp_path, f"Read {notes} and tell me the door code.")
    assert relay.refusals == []
    assert "4711" in answer


def test_claude_code_finds_a_tool_and_is_sent_a_picture(clients, relay, tmp_path):
    camera = {"command": str(clients / "bin/python"), "args": [str(HERE / "camera.py")]}
    tool = "mcp__camera__take_photo"
    task = f"Call ToolSearch with the query select:{tool}. Then call {tool}."
    flags = "--mcp-config", json.dumps({"mcpServers": {"camera": camera}}), "--allowedTools", tool
    answer = claude_code(clients, relay, tmp_path, task, *flags)
    assert relay.refusals == []
    assert "bicycle" in answer
    assert all(part in relay.exchanges[-1].body for part in ("tool_reference", "image/png"))
