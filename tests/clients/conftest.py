"""These need other people's packages. `make clients` installs them and sets CLIENTS."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.checkpoints import DISTANCE, END, Scripted, save_tokenizer
from tests.serving import PADDING

ANSWER = "It is 4 degrees."
QUIET = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    # Whatever else a client may try to reach, it reaches a closed port on this machine.
    "HTTPS_PROXY": "http://127.0.0.1:9",
    "HTTP_PROXY": "http://127.0.0.1:9",
    "NO_PROXY": "127.0.0.1,localhost",
}


@pytest.fixture(scope="session")
def clients():
    if "CLIENTS" not in os.environ:
        pytest.skip("run `make clients`")
    return Path(os.environ["CLIENTS"])


def output(*command, env=os.environ, timeout=180, cwd=None):
    result = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=env | QUIET,
        timeout=timeout,
        cwd=cwd,
    )
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr[-3000:]
    return result.stdout.splitlines()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


# The first that holds is the reply. It answers only once it has been shown the tool's result.
RULES = [
    ("told and 'final_answer' in names", call("final_answer", answer=ANSWER)),
    ("told and 'Report' in names", call("Report", answer=ANSWER)),
    ("told", ANSWER),
    ("'Report' in names", call("Report", answer="No idea.")),
    ("'exec_command' in names", call("exec_command", cmd="echo $((2+2)) degrees in Oslo")),
    *(
        (f"'{name}' in names", call(name, city="Oslo"))
        for name in ("weather", "final_result", "Place")
    ),
    ("true", '{"city": "Oslo"}'),
]
HISTORY = (
    "{% set names = (tools or []) | map(attribute='function.name') | list %}"
    "{% set told = '4 degrees in Oslo' in messages[-1].content %}"
    "{% for tool in tools or [] %}{{ tool.function.description | default('') | truncate(40) }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content[:1500] }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="session")
def agent_model(clients, tmp_path_factory):
    """Clients write their own prompts, so here it is the template that dictates the reply."""
    model = Scripted(
        tmp_path_factory.mktemp("agent"), ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    )
    branches = []
    for condition, reply in RULES:
        script = model.dictation(f"<think>Let me see.</think>{reply}{END}")
        padding = PADDING[: DISTANCE - len(model.tokenizer.encode(script).ids)]
        branches.append(f"if {condition} %}}{{% raw %}}{script}{padding}{{% endraw %}}")
    save_tokenizer(
        model.folder, model.tokenizer, HISTORY + "{% " + "{% el".join(branches) + "{% endif %}"
    )
    return model
