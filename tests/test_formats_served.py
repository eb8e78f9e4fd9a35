"""Each kind of format, through a real server, on its published template where we have it."""

import pytest

from parsers.formats import FORMATS
from tests import shared
from tests.checkpoints import END, TEMPLATE, Scripted, marker_tokens
from tests.serving import OSLO, TOOLS, Server
from tests.test_steering import looping

QWEN_XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
GLM = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
INKLING = '<|content_invoke_tool_json|>{"name":"weather","args":{"city":"Oslo"}}<|end_message|>'
HARMONY = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'
NEXT = "<|end|><|start|>assistant"
# For each: its template, how a thought opens and closes, how an answer opens, a call, and its EOS.
MODELS = {
    "hermes": ("qwen3.jinja", "<think>", "</think>", "", HERMES, END),
    "qwen_xml": ("qwen3.5.jinja", "", "</think>", "", QWEN_XML, END),
    "glm47": ("glm-4.7-flash.jinja", "", "</think>", "", GLM, "<|observation|>"),
    "inkling": (
        "inkling.jinja",
        "<|content_thinking|>",
        "<|end_message|>",
        "<|message_model|><|content_text|>",
        f"<|message_model|>weather{INKLING}",
        "<|content_model_end_sampling|>",
    ),
    "lfm2": (
        "lfm2.5.jinja",
        "<think>",
        "</think>",
        "",
        "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>",
        END,
    ),
    "mistral": (
        "ministral-3-reasoning.jinja",
        "[THINK]",
        "[/THINK]",
        "",
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
        END,
    ),
    "harmony": (
        "gpt-oss.jinja",
        "<|channel|>analysis<|message|>",
        NEXT,
        "<|channel|>final<|message|>",
        HARMONY,
        "<|call|>",
    ),
}


class Served:
    def __init__(self, server, name):
        self.server, self.name = server, name
        _, self.opener, self.closer, self.answer, self.call, self.end = MODELS[name]
        self.thought = f"{self.opener}Hm.{self.closer}"

    def say(self, script, **fields):
        variables = {"enable_thinking": not self.opener} if not shared.SHARED.is_dir() else {}
        fields = {"tools": TOOLS, "chat_template_kwargs": variables, "max_tokens": 400} | fields
        return self.server.say(script, end=self.end, **fields)


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    name, published = request.param, shared.SHARED.is_dir()
    template = shared.template(MODELS[name][0]) if published else TEMPLATE
    model = Scripted(tmp_path_factory.mktemp(name), marker_tokens(FORMATS[name]), template)
    with Server(model, *([] if published else ["--format", name])) as server:
        assert f"format   {name}" in server.log
        yield Served(server, name)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_thought_and_a_call(served, choice):
    said = served.say(served.thought + served.call, tool_choice=choice)
    assert (said.reasoning, said.content, said.calls, said.finish, said.kinds) == (
        "Hm.",
        "",
        [OSLO],
        "tool_calls",
        [],
    )


def test_a_second_turn_answers(served):
    message = served.say(served.thought + served.call).message
    result = {
        "role": "tool",
        "tool_call_id": message["tool_calls"][0]["id"],
        "content": "4 degrees",
    }
    said = served.say(f"{served.thought}{served.answer}It is 4.", after=[message, result])
    assert (said.content, said.calls, said.finish) == ("It is 4.", [], "stop")


def test_an_undeclared_name_cannot_be_written(served):
    assert served.say(
        served.thought + served.call.replace("weather", "weXther"),
        logit_bias={served.server.scripted.token("a"): 1},
    ).calls == [OSLO]


def test_json_after_a_thought(served):
    said = served.say(
        f'{served.thought}{served.answer}{{"a": 1}}', response_format={"type": "json_object"}
    )
    assert (said.reasoning, said.content) == ("Hm.", '{"a": 1}')


def test_a_budget_closes_the_thought_in_the_formats_own_way(served):
    laid_out = served.name in ("hermes", "qwen_xml") and shared.SHARED.is_dir()
    closer = f"\n{served.closer}\n\n" if laid_out else served.closer
    skipped = "x" * len(served.server.scripted.tokenizer.encode(closer).ids)
    script = f"{served.opener}abc{skipped}{served.answer}Done."
    said = served.say(script, thinking_budget=3, logprobs=True)
    assert (said.reasoning, said.content, said.kinds) == ("abc", "Done.", ["thinking_budget"])
    written = "".join(entry["token"] for entry in said.reply["choices"][0]["logprobs"]["content"])
    assert f"abc{closer}{served.answer}Done." in written


def test_an_opener_in_mid_thought(served):
    if served.name == "harmony":
        pytest.skip("its calls open in a header, which a thought does not have")
    call = INKLING if served.name == "inkling" else served.call
    said = served.say(f"{served.opener}Hm.{call}{served.closer * (served.name != 'inkling')}")
    if FORMATS[served.name].thinking.ended_by_call:
        assert (said.reasoning, said.calls, said.kinds) == ("Hm.", [OSLO], [])
        rival = {served.server.scripted.token("x"): 19}
        assert (
            served.say(f"{served.opener}Hm.{call}", after=looping(), logit_bias=rival).calls == []
        )
    else:
        assert said.calls == []
        assert "call_in_thought" in said.kinds


@pytest.mark.parametrize(("lead", "calls"), [(11, []), (13, [OSLO])])
def test_the_loop_bias_is_twelve(served, lead, calls):
    rival = {
        served.server.scripted.token("<|message|>" if served.name == "harmony" else "x"): 30 - lead
    }
    said = served.say(served.thought + served.call, after=looping(), logit_bias=rival)
    assert (said.calls, said.kinds[0]) == (calls, "tool_loop")


def test_a_call_without_its_opener_is_steered_like_any_other(served):
    if served.name != "qwen_xml":
        pytest.skip("its calls have no marker of their own")
    script = served.thought + served.call.removeprefix("<tool_call>\n")
    rival = {"logit_bias": {served.server.scripted.token("x"): 19}}
    assert served.say(script, **rival).calls == [OSLO]
    for fields in ({"after": looping()}, {"tool_choice": "none"}):
        said = served.say(script, **rival, **fields)
        assert (said.calls, said.content[:10]) == ([], "xfunction=")
