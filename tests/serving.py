"""Runs `reins serve` as a user would, on a free loopback port."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.checkpoints import DISTANCE, END

REINS = str(Path(sys.executable).with_name("reins"))
PADDING = "".join(map(str, range(DISTANCE)))


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def reins(*arguments, text="", **environment):
    command = [REINS, *map(str, arguments)]
    return subprocess.run(
        command,
        input=text,
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=300,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def lowered(folder, **limits):
    """The environment of a server with these limits, which would take too long to reach."""
    (folder / "sitecustomize.py").write_text(
        f"from server import limits; vars(limits).update({limits})"
    )
    return {"PYTHONPATH": str(folder)}


class Server:
    def __init__(self, model, *flags, key=None, env=None):
        self.scripted = model if hasattr(model, "folder") else None
        self._log = tempfile.NamedTemporaryFile("r", suffix=".log")  # noqa: SIM115
        with open(self._log.name, "a") as output:
            command = [REINS, "serve", str(getattr(model, "folder", model)), "--port", "0", *flags]
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | (env or {})
            )
        wait_for(lambda: "Try it" in self.log or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"at (http://\S+)/v1", self.log)[1]
        self.port = int(self.url.rpartition(":")[2])
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, **body):
        return self.ok("/v1/chat/completions", **body)

    def events(self, path, **body):
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            return [
                json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")
            ]

    @contextlib.contextmanager
    def endless(self, path="/v1/chat/completions", **body):
        """A stream that is under way, as its lines."""
        body = {"messages": [user("Go on.")], "stream": True, "ignore_eos": True} | body
        with self.http.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            lines = response.iter_lines()
            next(lines)
            yield lines

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value
            for s in samples
            if s.name == f"reins_{name}" and labels.items() <= s.labels.items()
        )

    def load(self):
        return self.http.get("/v1/loads").json()["loads"][0]

    def dictate(self, script, *, before=(), after=(), end=END, **body):
        """A chat request to which the scripted model replies with `script`."""
        text = self.scripted.dictation(script + end)

        def request(padding):
            return {"messages": [*before, user(f"Ω{text}{PADDING[:padding]}"), *after], **body}

        tokens = self.ok("/tokenize", **request(1))["tokens"]
        start = len(tokens) - tokens[::-1].index(self.scripted.tokenizer.encode("Ω").ids[0]) + 1
        padding = DISTANCE - (len(tokens) - start) + 1
        assert padding > 0, "the script and what follows it are too long"
        return request(padding)

    def say(self, script, **body):
        """The whole reply, having checked that the stream says the same."""
        request = self.dictate(script, **body)
        reply, streamed = self.chat(**request), self.events("/v1/chat/completions", **request)
        choice = reply["choices"][0]
        deltas = [chunk["choices"][0]["delta"] for chunk in streamed]
        for field in ("content", "reasoning"):
            assert "".join(d.get(field, "") for d in deltas) == (choice["message"].get(field) or "")
        assert streamed[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
        assert streamed[-1]["interventions"] == reply["interventions"]
        pieces = [call for delta in deltas for call in delta.get("tool_calls", ())]
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            own = [piece["function"] for piece in pieces if piece["index"] == index]
            assert [piece["name"] for piece in own if "name" in piece] == [call["function"]["name"]]
            assert "".join(piece["arguments"] for piece in own) == call["function"]["arguments"]
        return Said(reply)


class Said:
    def __init__(self, reply):
        self.reply = reply
        self.message = reply["choices"][0]["message"]
        self.content = self.message["content"] or ""
        self.reasoning = self.message.get("reasoning", "")
        self.finish = reply["choices"][0]["finish_reason"]
        functions = (call["function"] for call in self.message.get("tool_calls", ()))
        self.calls = [
            (function["name"], json.loads(function["arguments"])) for function in functions
        ]
        self.kinds = [intervention["kind"] for intervention in reply["interventions"]]


def user(text):
    return {"role": "user", "content": text}


def function(name, properties=None, required=(), **more):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def closed(properties, required=True):
    names = list(properties) if required else []
    return {
        "type": "object",
        "properties": properties,
        "required": names,
        "additionalProperties": False,
    }


def answer(schema, strict=False):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}


WEATHER = function("weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"])
CLOCK = function("clock")
TOOLS = [WEATHER, CLOCK]
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
OSLO = ("weather", {"city": "Oslo"})
