"""Each line of data/faults.jsonl: model-written samples of faults that users of servers report.

A sample's `expected` is prose for the most part, so each kind has its check here.
"""

import json
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from parsers.derivation.specimens import USER, after
from parsers.schemas import Tool
from server import bodies
from server.conversation import Conversation, Message, PastCall
from server.dialects.messages_request import MessagesRequest
from server.dialects.responses_request import ResponsesRequest, as_messages
from server.prompt.call_ids import CallIds
from tests.checkpoints import END, Scripted, marker_tokens
from tests.serving import OSLO, REINS, Server
from tests.templates import loaded, source
from tests.test_derivation import round_trips

SAMPLES = [
    json.loads(line)
    for line in (Path(__file__).parent / "data/faults.jsonl").read_bytes().splitlines()
]


def samples(how):
    found = [sample for sample in SAMPLES if sample["how"] == how]
    if how == "request":  # Those of one template share a server.
        found.sort(key=lambda sample: sample["input"]["template"])
    return pytest.mark.parametrize("sample", found, ids=lambda sample: sample["kind"])


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    running = {}
    with ExitStack() as stack:

        def server(name):
            if name not in running:
                stack.close()
                running.clear()
                markers = marker_tokens(loaded(name).format)
                model = Scripted(tmp_path_factory.mktemp("fault"), markers, source(name))
                running[name] = stack.enter_context(Server(model))
            return running[name]

        yield server


IN_PROMPT = {
    "gemma-own-call-replayed-as-json": 'call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    "gemma-preamble-leaves-no-model-turn": "Let me check.<|tool_call>call:clock{}",
    "parameter-hidden-from-model": 'description:{type:<|"|>STRING<|"|>}',
    "string-false-in-kwargs": "<think>\n\n</think>\n\n",
    "ref-hidden-from-model": "q: {\ncity:",
    "replayed-thought-dropped": "<think>My plan.</think>",
    "kimi-foreign-id-not-mapped": "<|tool_call_begin|>functions.clock:0",
}
WRITTEN = {
    "call-without-opener-lost": lambda said: said.calls == [OSLO] and "<" not in said.content,
    "think-token-in-answer": lambda said: said.content == "re.sub(r'<think>.*?</think>', '', s)",
}
ADJUSTED = {
    "image-in-old-result": ["placeholder"],
    "one-sloppy-schema-fails-request": ["relaxed_schema"],
    "enum-on-array": ["relaxed_schema"],
}


@samples("request")
def test_request(serve, sample):
    kind, given = sample["kind"], sample["input"]
    server, body = serve(given["template"]), given["body"]
    if "model_writes" in given:
        said = server.say(given["model_writes"], tools=body.get("tools", []))
        if kind in WRITTEN:
            assert WRITTEN[kind](said), said.reply
        else:
            expected = {key: value for key, value in sample["expected"].items() if key != "note"}
            assert [arguments for _, arguments in said.calls] == [expected]
    elif kind in IN_PROMPT:
        prompt = server.ok("/detokenize", tokens=server.ok("/tokenize", **body)["tokens"])["prompt"]
        assert IN_PROMPT[kind] in prompt
        assert not prompt.rstrip().endswith("<turn|>")
    else:
        # A few tokens show that it is served. The stop does not change the limit of -1.
        ending = {"logit_bias": {server.scripted.token(END): 100}, "steering": "off"}
        response = server.http.post(given["path"], content=json.dumps(body | ending))
        assert response.status_code == 200, response.text
        adjustments = response.json().get("adjustments", [])
        assert [adjustment["kind"] for adjustment in adjustments] == ADJUSTED.get(kind, [])


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("image-in-old-result", "[image omitted"),
        ("lone-surrogate", "cut \ufffd"),
        ("codex-item-refused", "List the files."),
        ("claude-code-tool-blocks", "The tool `look` is now available."),
    ],
)
def test_what_was_refused_reaches_the_prompt(kind, text):
    (given,) = [sample["input"] for sample in SAMPLES if sample["kind"] == kind]
    body = bodies.parse(json.dumps(given["body"]).encode())
    if given["path"] == "/v1/responses":
        request = ResponsesRequest.model_validate(body)
        conversation = request.conversation(as_messages(request.input))
    else:
        conversation = MessagesRequest.model_validate(body).conversation()
    assert text in loaded(given["template"]).text(conversation)


@samples("template")
def test_template(sample):
    own = loaded(sample["input"])
    call = PastCall(CallIds(own.format, []).new("find", 0), "find", '{"query": "tides"}')
    messages = [
        Message("user", USER),
        Message("assistant", "Hello."),
        Message("user", "Go on."),
        Message("assistant", reasoning="My plan.", calls=(call,)),
        Message("tool", "High at noon.", call_id=call.id),
    ]
    tool = Tool("find", {"type": "object", "properties": {"query": {"type": "string"}}})
    prompt = after(own.text(Conversation(messages, [tool], thinking=True)), USER)
    assert not own.doubt
    assert "{{" not in prompt
    if named := re.match(r"(hermes|lfm2)\b", sample["expected"]):
        assert own.format.name == named[1]
    if own.format.name != "lfm2":  # Its template writes no call.
        assert round_trips(own)
    if sample["kind"] == "replayed-thought-dropped":
        assert "My plan." in prompt
    if sample["kind"] == "history-bypasses-template":
        assert re.search(
            r"<\|im_system\|>.*## Return of functions.find:0.{1,3}High at noon", prompt, re.S
        )


@samples("parse")
def test_parse(sample):
    command = [REINS, "parse", "--format", sample["input"]["format"]]
    output = subprocess.check_output(command, input=sample["input"]["text"], text=True)
    assert [call["arguments"] for call in json.loads(output)["tool_calls"]] == [sample["expected"]]
