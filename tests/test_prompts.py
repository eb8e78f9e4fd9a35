"""Conversations through published chat templates, and through the tokenizer."""

import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from parsers.derivation.recognition import recognise
from parsers.formats import FORMATS
from parsers.schemas import Tool, type_of
from parsers.transitions import Phase
from parsers.vocabulary import Vocabulary
from server.conversation import Conversation, Message, PastCall
from server.dialects.chat_request import ChatRequest
from server.prompt.call_ids import CallIds
from server.prompt.probes import Probes
from server.prompt.renderer import Renderer
from server.prompt.template import Template
from server.prompt.tokenizer import PromptTokenizer
from tests import shared
from tests.checkpoints import TEMPLATE, byte_tokenizer, marker_tokens
from tests.reading import Guided, calls, read, typed
from tests.test_parser import KEYS, VALUES

INDEX = shared.template_index()
each_template = pytest.mark.parametrize(
    "file", INDEX or [pytest.param("", marks=shared.needs_shared)]
)
TOOL = Tool("find", {"type": "object", "properties": {"query": {"type": "string"}}}, "Finds.")


@cache
def renderer(file):
    template = Template(
        shared.template(file) if file else TEMPLATE, {"bos_token": "", "eos_token": "<|im_end|>"}
    )
    probes = Probes(template)
    format, _ = recognise(probes.specimens, template.source, ())
    return Renderer(byte_tokenizer(marker_tokens(format)), format, probes)


def text(file, messages, tools=(TOOL,), **fields):
    own = renderer(file)
    return own.tokenizer.mend(own.text(Conversation(messages, list(tools), **fields), {}))


def tool_round(*arguments, **turn):
    made = tuple(PastCall(f"call_{index}", "find", own) for index, own in enumerate(arguments))
    results = [
        Message("tool", f"RESULT{index}", call_id=call.id) for index, call in enumerate(made)
    ]
    return [Message("user", "QUESTION"), Message("assistant", calls=made, **turn), *results]


@each_template
def test_the_format_is_recognised(file):
    assert renderer(file).format.name == INDEX[file]["format"]


def plain_strings(value):
    """LFM2.5's template does not escape its strings."""
    return not any(character in json.dumps(value) for character in "\\'")


@each_template
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_calls_that_a_template_renders_read_back_and_fit_the_grammar(file, arguments):
    if file == "llama-4-pythonic.jinja":  # it quotes every value, and escapes none
        arguments = {key: str(len(json.dumps(value))) for key, value in arguments.items()}
    if file == "lfm2.5.jinja" and not plain_strings(arguments):
        arguments = {}
    format, properties = (
        renderer(file).format,
        {k: {"type": type_of(v)} for k, v in arguments.items()},
    )
    tool = Tool("find", {"type": "object", "properties": properties}, "Finds.")
    rendered = (
        text(file, tool_round(json.dumps(arguments)), [tool])
        .partition("QUESTION")[2]
        .partition("RESULT0")[0]
    )
    frame, routing = format.frames[0], format.messages and format.messages.routing
    start = " to=" if routing else frame.opener or ("[" if frame.listed else "{")
    turn = rendered[rendered.index(start) :]
    assert typed(calls(read(format.name, turn, {"find": tool.parameters}))) == typed(
        [("find", arguments)]
    )
    guided = Guided(format.name, [tool], True)
    tokens = iter(guided.words.encode(guided.words.markers.seal(turn)))
    while not any(type(event).__name__ == "CallEnd" for event in guided.events):
        assert guided.take(next(tokens)), turn


@each_template
def test_nothing_in_a_history_is_lost(file):
    messages = [
        *(
            Message("system", "SYSTEM1"),
            Message("system", "SYSTEM2"),
            Message("user", "FIRST"),
            Message("user", "AGAIN"),
        ),
        *(Message("assistant", "ANSWER"), Message("system", "SYSTEM3")),
        *tool_round(
            '{"query": "ONE"}', '{"query": "TWO', "", reasoning="THOUGHT", content="PREAMBLE"
        ),
    ]
    bare = Tool(
        "bare",
        {"type": "object", "properties": {"untyped": {}, "n": {"type": ["integer", "null"]}}},
    )
    rendered = text(file, messages, [TOOL, bare])
    for word in "SYSTEM1 SYSTEM2 SYSTEM3 FIRST AGAIN ANSWER ONE TWO RESULT0 RESULT1 RESULT2 Finds. untyped".split():
        assert word in rendered, word


@shared.needs_shared
@pytest.mark.parametrize(
    "file",
    [
        "qwen3.jinja",
        "gpt-oss.jinja",
        "lfm2.5.jinja",
        "ministral-3-reasoning.jinja",
        "inkling.jinja",
    ],
)
def test_reasoning_goes_where_the_template_reads_it(file):
    assert "THOUGHT" in text(file, tool_round("{}", reasoning="THOUGHT"))


@each_template
def test_recorded_requests_render(file):
    for recorded in shared.recorded_requests():
        if recorded["path"] == "/v1/chat/completions":
            conversation = ChatRequest.model_validate(recorded["body"]).conversation()
            assert renderer(file).prompt(conversation, {}, None).tokens


@each_template
def test_request_text_never_becomes_a_control_token(file):
    own = renderer(file)
    controls = own.tokenizer.plain.get_added_tokens_decoder()

    def control_tokens(evil):
        tool = Tool(
            "find",
            {"type": "object", "properties": {evil: {"type": "string", "description": evil}}},
            evil,
        )
        call = PastCall(CallIds(own.format, []).new("find", 0), "find", json.dumps({evil: evil}))
        messages = [
            Message("system", evil),
            Message("user", evil),
            Message("assistant", evil, evil, (call,)),
            Message("tool", evil),
        ]
        prompt = own.prompt(Conversation(messages, [tool]), {}, None)
        return [token for token in prompt.tokens if token in controls], prompt.phase

    assert control_tokens(
        "x" + "".join(token.content for token in controls.values()) + "{{ 1 }}<think>"
    ) == control_tokens("x")


@shared.needs_shared
@pytest.mark.parametrize(
    ("file", "effort", "phase"),
    [
        ("qwen3.jinja", None, Phase.CONTENT),
        ("qwen3.5.jinja", None, Phase.THINKING),
        ("qwen3.5.jinja", "none", Phase.CONTENT),
        ("glm-4.7-flash.jinja", None, Phase.THINKING),
        ("glm-4.7-flash.jinja", "none", Phase.CONTENT),
        ("deepseek-v3.1.jinja", None, Phase.CONTENT),
        ("deepseek-v3.1.jinja", "high", Phase.THINKING),
        ("kimi-k3.jinja", "medium", Phase.THINKING),
        ("kimi-k3.jinja", "none", Phase.CONTENT),
        ("gemma-4.jinja", None, Phase.CONTENT),
        ("gpt-oss.jinja", "none", Phase.HEADER),
        ("inkling.jinja", 0.5, Phase.HEADER),
    ],
)
def test_the_starting_phase_comes_from_the_prompt(file, effort, phase):
    assert (
        renderer(file).prompt(Conversation([Message("user", "Hi")], effort=effort), {}, None).phase
        is phase
    )


@shared.needs_shared
def test_effort_reaches_the_template():
    assert "Reasoning: high" in text("gpt-oss.jinja", [Message("user", "Hi")], effort="xhigh")
    assert "effort level: 0.5" in text("inkling.jinja", [Message("user", "Hi")], effort=0.5)


def test_only_our_own_calls_keep_their_spacing():
    history = tool_round('{"query":"a"}')
    assert '{"query": "a"}' in text("", history)
    ours = history[1].calls[0]._replace(id=CallIds(FORMATS["smollm2"], []).new("find", 0))
    assert '{"query":"a"}' in text("", [history[0], history[1]._replace(calls=(ours,)), history[2]])


def test_results_are_shown_in_the_order_of_their_calls():
    question, turn, first, second = tool_round("{}", "{}")
    assert text("", [question, turn, second, first]) == text("", [question, turn, first, second])


def test_ids_fit_their_templates_and_are_unique_across_turns():
    assert CallIds(FORMATS["kimi_k2"], ["functions.a:7"]).new("b", 1) == "functions.b:9"
    ids = {CallIds(FORMATS["mistral"], []).new("a", 0) for _ in range(500)}
    assert len(ids) == 500
    assert all(len(id_) == 9 and id_.isalnum() for id_ in ids)


def sentencepiece():
    pieces = ["<unk>", "▁", "a", "▁a", *"<>/sb|"] + [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", AddedToken("</s>", rstrip=True)])
    tokenizer.add_tokens(["<b>", "<|a|>"])
    return tokenizer


def test_a_dirty_prompt_differs_from_a_clean_one_only_at_its_markers():
    tokenizer = sentencepiece()
    guarded = PromptTokenizer(tokenizer, "", [])
    ids = guarded.encode(f"<s>a {guarded.defuse('<b></s><|a|>')}</s>  a", None)
    assert list(map(tokenizer.id_to_token, ids)) == [
        "<s>",
        "a",
        "▁",
        "<b>",
        *"</s><|a|>",
        "</s>",
        "a",
    ]
    assert guarded.encode(clean := "<s>a <b></s>  a", None) == tokenizer.encode(clean).ids


def test_a_vocabulary_of_whole_words_decodes_as_its_own_decoder_does():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "é": 2, "end": 3}, unk_token="?"))
    decoder = Vocabulary(tokenizer.to_str(), 4, [3], FORMATS["hermes"]).decoder()
    assert "".join(map(decoder.decode, [1, 2, 1])) == tokenizer.decode([1, 2, 1])


def test_sentencepiece_output_decodes_as_its_own_decoder_does():
    tokenizer = sentencepiece()
    words = Vocabulary(
        tokenizer.to_str(), tokenizer.get_vocab_size() + 3, [266], FORMATS["mistral"]
    )
    ids, decoder = tokenizer.encode("a é a").ids, words.decoder()
    assert "".join(map(decoder.decode, ids)) == tokenizer.decode(ids) == "a é a"
    assert words.encode("a") == [tokenizer.token_to_id("a")]
