import contextlib
import json
import os
import pty
import socket
import subprocess
import sys

import pytest
import typer

from server.cli.main import app
from tests.checkpoints import Scripted, byte_tokenizer, save_tokenizer
from tests.families import make_config, save_random
from tests.serving import HERMES_CALL, REINS, TOOLS, Server, reins, user, wait_for


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--kv-cache-memory", "900T"], "Lower --kv-cache-memory"),
        (["--kv-cache-memory", "1M", "--max-model-len", "8000"], "Raise --kv-cache-memory"),
        (["--max-model-len", "9000"], "Lower --max-model-len"),
        (["--device", "cuda:63"], "--device cpu"),
        (["--host", "0.0.0.0"], "--allow-no-api-key"),
        (["--max-model-len", "32k"], "8192 tokens at most"),
        (["--revision", "v1"], "only a hub model"),
        (["--api-key", " "], "--api-key is empty"),
        (["--chat-template", "nowhere.jinja"], "--chat-template"),
    ],
)
def test_a_bad_start_gets_one_line_that_says_what_to_do(hermes_model, flags, advice):
    result = reins("serve", hermes_model.folder, "--port", 0, *flags)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert advice in line


def test_a_wrong_name_and_a_taken_port(hermes_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        results = [
            (reins("serve", hermes_model.folder, REINS_PORT=port), "another --port"),
            (reins("serve", "no/such-model", "--port", 0, HF_HUB_OFFLINE="1"), "Check the name"),
            (reins("serve", "./nowhere", "--port", 0), "not a folder"),
            (reins("serve", tmp_path, "--port", 0), "no config.json"),
        ]
    for result, advice in results:
        (line,) = result.stderr.splitlines()
        assert (result.returncode, advice in line) == (1, True), line


def test_every_flag_of_serve_has_a_variable():
    for parameter in typer.main.get_command(app).commands["serve"].params:
        assert parameter.envvar == f"REINS_{parameter.name.upper()}"


def test_the_curl_line_works_with_the_checkpoints_defaults_and_end_tokens(tmp_path):
    model = Scripted(tmp_path, max_new_tokens=7)
    settings = json.loads((tmp_path / "generation_config.json").read_text())
    settings["eos_token_id"] = [settings["eos_token_id"], model.token("#")]
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    with Server(model) as server:
        line = server.log.splitlines()[-1].replace("curl", "curl --noproxy '*'")
        assert json.loads(subprocess.run(line, shell=True, capture_output=True).stdout)["choices"]
        assert (server.say("abcdefghij").content, server.say("ab#cd").content) == ("abcdefg", "ab")


def test_random_weights_need_only_a_config(tmp_path):
    model = Scripted(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with Server(model, "--random-weights", "--quantize", "int8") as server:
        assert (
            server.chat(messages=[user("Hi")], max_tokens=3, ignore_eos=True)["usage"][
                "completion_tokens"
            ]
            == 3
        )


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({ran!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path):
    model, ran, config = Scripted(tmp_path), tmp_path / "ran", tmp_path / "config.json"
    (tmp_path / "own.py").write_text(OWN_CODE.format(ran=str(ran)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"model_type": "own", "auto_map": classes})
    )
    assert "--trust-remote-code" in reins("serve", tmp_path, "--port", 0).stderr
    assert not ran.exists()
    with Server(
        model, "--trust-remote-code", env={"HF_MODULES_CACHE": str(tmp_path / "modules")}
    ) as server:
        assert server.say("Hello.").content == "Hello."
    assert ran.exists()


def test_a_recurrent_model_resumes_its_conversation(tmp_path):
    save_random(make_config("qwen3_5_text"), tmp_path)
    save_tokenizer(tmp_path, byte_tokenizer())
    with Server(tmp_path, "--kv-cache-memory", "200M") as server:
        first = server.chat(messages=[user("Hello there.")], max_tokens=5)
        messages = [user("Hello there."), first["choices"][0]["message"], user("More.")]
        usage = server.chat(messages=messages, max_tokens=5)["usage"]
        assert "512 slots, of which 128 can run at once" in server.log
    assert usage["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"]


@pytest.mark.parametrize("chunk", [[], ["--chunk", 1]])
def test_parse(tmp_path, chunk):
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    text = f"Hm.\n</think>\n\né{HERMES_CALL}{HERMES_CALL.replace('weather', 'other')}"
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    result = reins("parse", "--format", "hermes", "--thinking", "--tools", tools, *chunk, text=text)
    assert json.loads(result.stdout) == {"reasoning": "Hm.", "content": "é", "tool_calls": [call]}
    assert "'other'" in result.stderr
    assert (
        len(
            json.loads(reins("parse", "--format", "hermes", "--thinking", text=text).stdout)[
                "tool_calls"
            ]
        )
        == 2
    )
    tools.write_text("{")
    assert "tools.json" in reins("parse", "--format", "hermes", "--tools", tools).stderr


def test_parse_imports_nothing_heavy():
    script = "import sys, server.cli.main; print(*{'torch', 'numpy', 'pydantic', 'rich', 'llguidance'} & {*sys.modules})"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        == "\n"
    )


def test_chat_shows_reasoning_calls_and_speed_and_no_escapes(server, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    script = "<think>Hm.</think>\x1b[2J" + HERMES_CALL.replace("\n", "")
    typed = server.dictate(script)["messages"][0]["content"]
    shown = reins("chat", "--url", server.url, "--tools", tools, text=f"{typed}\n").stdout
    assert all(
        part in shown
        for part in (
            "Hm.",
            "\\x1b[2J",
            '→ weather {"city": "Oslo"}',
            "tokens/s",
            "result of weather",
        )
    )
    assert "\x1b" not in shown


def test_top(server):
    server.say("Hello.")
    shown = reins("top", "--once", "--interval", 0.1, REINS_URL=server.url).stdout
    assert all(
        part in shown for part in ("KV cache in use", "prefix cache hits", "requests: stop", "p95")
    )
    assert "No server answers" in reins("top", "--url", "http://127.0.0.1:9").stderr


def test_version_short_help_and_vllms_flags():
    assert reins("--version").stdout.startswith("reins 0.")
    assert all("--help" in reins(*command, "-h").stdout for command in ([], ["serve"]))
    result = reins(
        "serve", "m", "--enable-auto-tool-choice", "--tool_call_parser=hermes", COLUMNS="200"
    )
    assert result.returncode == 2
    assert all(hint in result.stderr for hint in ("always on", "--tool-call-parser: leave it out"))
    result = reins("serve", "m", "--kv-cache-dtype", "fp8_e4m3", COLUMNS="200")
    assert (result.returncode, "no fp8 cache; give int8" in result.stderr) == (2, True)


def test_a_context_in_thousands(hermes_model):
    with Server(hermes_model, "--max-model-len", "1.5k") as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 1536


def test_chat_edits_lines_and_has_commands(server):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command, shown = [REINS, "chat", "--url", server.url], bytearray()
    chat = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"}
    )

    def read():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(ours, 9999))
        return shown

    try:
        # The second line is typed with the left arrow, and the third is recalled with the up arrow.
        for count, keys in enumerate([b"/clear\r", b"/hep\x1b[Dl\r", b"\x1b[A\r", b"/exit\r"]):
            wait_for(lambda count=count: read().count(b"you> ") > count)
            os.write(ours, keys)
        assert chat.wait(30) == 0
        assert shown.count(b"forget the conversation") == 2
    finally:
        chat.kill()
