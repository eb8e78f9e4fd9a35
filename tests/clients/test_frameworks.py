import os
from pathlib import Path

import pytest

from tests.clients.conftest import ANSWER, output
from tests.serving import Server


@pytest.fixture(scope="module")
def agent(agent_model):
    with Server(agent_model) as running:
        yield running


@pytest.mark.parametrize(
    "name", ["agents", "pydantic_ai", "langgraph", "litellm", "smolagents", "instructor"]
)
def test_python_framework(clients, agent, name):
    script = Path(__file__).with_name("frameworks.py")
    assert output(clients / "bin/python", script, name, agent.url)[-2:] == [ANSWER, "Oslo"]


def test_vercel_ai_sdk(clients, agent):
    first, *_warnings, last = output("node", clients / "vercel.mjs", agent.url)
    assert (first, last) == (ANSWER, "Oslo")


def test_codex(clients, agent, tmp_path):
    (tmp_path / "config.toml").write_text(
        f"""
        model = "local"
        model_provider = "reins"
        model_providers.reins = {{ name = "Reins", base_url = "{agent.url}/v1" }}
        chatgpt_base_url = "{agent.url}"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features = {{ plugins = false, apps = false }}
        otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
        """
    )
    # The one command that the scripted model runs is an echo, and containers lack Codex's sandbox.
    flags = "--skip-git-repo-check", "--sandbox", "danger-full-access"
    environment = os.environ | {"CODEX_HOME": str(tmp_path)}
    codex = clients / "node_modules/.bin/codex"
    assert (
        output(codex, "exec", *flags, "What is the weather?", env=environment, cwd=tmp_path)[-1]
        == ANSWER
    )
