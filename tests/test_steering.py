import json

import pytest

from tests.checkpoints import CONFIDENCE, DISTANCE, END, Scripted
from tests.serving import HERMES_CALL, OSLO, TOOLS, Server

SMOL_CALL = '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>'


def looping(times=3):
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "?"},
    ] * times


def ahead_by(server, lead):
    """Makes "x" the runner-up everywhere."""
    return {"logit_bias": {server.scripted.token("x"): CONFIDENCE - lead}, "tools": TOOLS}


def test_a_healthy_reply_is_left_alone(server):
    said = server.say(f"<think>Plan.</think>{HERMES_CALL}", after=looping(2), **ahead_by(server, 1))
    assert (said.reasoning, said.calls, said.kinds) == ("Plan.", [OSLO], [])


def test_the_opener_is_masked_in_a_thought_whatever_its_lead(server):
    script, sure = "<think>a<tool_call>b</think>c", ahead_by(server, 29)
    said = server.say(script, **sure)
    assert (said.reasoning, said.content, said.kinds) == ("axb", "c", ["call_in_thought"])
    observed, off = (server.say(script, steering=mode, **sure) for mode in ("observe", "off"))
    assert observed.reasoning == off.reasoning == "a<tool_call>b"
    assert (observed.reply["interventions"][0]["enforced"], off.kinds) == (False, [])


@pytest.mark.parametrize(
    ("lead", "fields", "calls", "kinds"),
    [
        (11, {}, [], ["tool_loop"]),
        (13, {}, [OSLO], ["tool_loop"]),
        (13, {"loop_bias": 14}, [], ["tool_loop"]),
        (11, {"steering": "observe"}, [OSLO], ["tool_loop"]),
        (11, {"steering": "off"}, [OSLO], []),
        (11, {"tool_choice": "required"}, [OSLO], []),
        (11, {"tool_choice": {"type": "function", "function": {"name": "weather"}}}, [OSLO], []),
        (11, {"polling_tools": ["clock"]}, [OSLO], []),
    ],
)
def test_a_loop_lowers_the_opener(server, lead, fields, calls, kinds):
    said = server.say(HERMES_CALL, after=looping(), **ahead_by(server, lead), **fields)
    assert (said.calls, said.kinds) == (calls, kinds)


def test_a_budget_closes_the_thought_which_cannot_reopen(server):
    said = server.say("<think>abcdef<think>g", thinking_budget=3, **ahead_by(server, 29))
    assert (said.reasoning, said.content, said.kinds) == ("abc", "efxg", ["thinking_budget"])
    assert server.say("<think>abc</think>d", thinking_budget=3).kinds == []
    assert server.say("<think>ab", thinking_budget=0).content == "b"
    assert server.say("<think>aéb</think>c", thinking_budget=2).reasoning == "aé"
    observed = server.say("<think>abcdef</think>g", thinking_budget=3, steering="observe")
    assert (observed.reasoning, observed.kinds) == ("abcdef", ["thinking_budget"])


def test_a_quarter_of_the_limit_is_kept_for_the_answer(server):
    said = server.say("<think>" + "abcdefghij" * 9, max_tokens=40)
    assert (len(said.reasoning), len(said.content), said.kinds) == (28, 10, ["answer_room"])


def test_an_end_in_mid_thought_closes_it_and_an_answer_follows(server):
    said = server.say(f"<think>Hm.{END}{END}Yes.", **ahead_by(server, 29))
    assert (said.reasoning, said.content, said.kinds) == ("Hm.", "xYes.", ["eos_in_thought"])
    assert server.say(f"<think>Hm.{END}Yes.", steering="off").content == ""


def test_a_thought_that_cycles_is_closed_but_content_is_not(server):
    cycle = "Wait, no. " * 60
    said = server.say(f"<think>{cycle}")
    assert (len(said.reasoning), said.kinds) == (394, ["thought_cycle"])
    assert server.say(cycle).content == cycle
    zeros = HERMES_CALL.replace("Oslo", "0" * 600)
    assert server.say(zeros, tools=TOOLS).calls == [("weather", {"city": "0" * 600})]


def test_a_cycle_with_a_long_period_is_closed(server):
    # With no end in its script, the model goes on to repeat its own last DISTANCE tokens.
    request = server.dictate(
        "Round.",
        end="",
        reasoning_effort="high",
        max_tokens=7000,
        logit_bias={server.scripted.token(t): -100 for t in (END, "<|im_start|>", "<think>")},
    )
    (intervention,) = server.chat(**request)["interventions"]
    assert f"every {DISTANCE} tokens" in intervention["reason"]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """Its opener is eleven tokens, or fewer where one token holds text and the opener's start."""
    with Server(Scripted(tmp_path_factory.mktemp("smol"), words=[". <", ">x"])) as running:
        yield running


def test_an_opener_of_many_tokens_is_biased_once(smol):
    assert smol.say(SMOL_CALL, after=looping(), **ahead_by(smol, 13)).calls == [OSLO]
    said = smol.say(SMOL_CALL, after=looping(), **ahead_by(smol, 11))
    assert (said.calls, said.content[:11]) == ([], "xtool_call>")
    said = smol.say(f"So. {SMOL_CALL}", after=looping(), **ahead_by(smol, 11))
    assert said.content.startswith("Soxtool_call>")


def test_an_ordinary_bracket_is_not_biased(smol):
    text = "if a < b: <tool> <<tool_cal"
    assert smol.say(text, after=looping(), **ahead_by(smol, 1)).content == text


def test_tool_choice_none_bans_an_opener_of_many_tokens(smol):
    said = smol.say(f"a < b {SMOL_CALL}", tool_choice="none", **ahead_by(smol, 29))
    assert (said.calls, said.content[:16]) == ([], "a < b xtool_call")


def test_a_token_that_runs_past_the_opener_is_still_checked(smol):
    said = smol.say(
        SMOL_CALL.replace(">[", ">x[", 1), tools=TOOLS, logit_bias={smol.scripted.token(">"): 5}
    )
    assert said.calls == [OSLO]


def test_a_format_with_no_opener_is_safe_and_the_server_sets_the_default(tmp_path):
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    with Server(Scripted(tmp_path), "--format", "json", env={"REINS_STEERING": "off"}) as server:
        assert server.say(call, after=looping(), tools=TOOLS).kinds == []
        said = server.say(call, after=looping(), steering="enforce", **ahead_by(server, 1))
        assert (said.calls, said.reply["interventions"][0]["enforced"]) == ([OSLO], False)
        # This shape gets past the grammar, so it is checked afterwards.
        unfit = '{"arguments": {"city": 1}, "name": "weather"}'
        assert server.chat(**server.dictate(unfit, tools=TOOLS))["choices"][0]["message"] == {
            "role": "assistant",
            "content": unfit,
            "refusal": None,
        }


def test_a_cut_thought_ends_with_its_last_whole_sentence(server):
    # The closer takes the place of what follows the full stop, and the script goes on from there.
    said = server.say("<think>One and two. Three.14 four five", thinking_budget=22)
    assert (said.reasoning, said.content) == ("One and two.", "Three.14 four five")
    said = server.say("<think>One and two. Three.</think>Four.", thinking_budget=22)
    assert (said.reasoning, said.content, said.kinds) == ("One and two. Three.", "Four.", [])


@pytest.mark.parametrize("steering", ["enforce", "off"])
def test_a_token_that_opens_another_turn_ends_the_reply(server, steering):
    script = "Done.<|im_start|>user\nMore."
    opener = server.scripted.token("<|im_start|>")
    tokens = server.ok("/tokenize", **server.dictate(script.replace("<|im_start|>", "#")))["tokens"]
    tokens[tokens.index(server.scripted.token("#"))] = opener
    # A plain completion has no turns, so it goes on.
    assert server.ok("/v1/completions", prompt=tokens)["choices"][0]["text"] == "Done.user\nMore."
    said = server.say(
        "Done", end="", steering=steering, logit_bias={opener: CONFIDENCE + 1}, min_tokens=4
    )
    assert (said.content, said.finish) == ("Done", "stop")


def test_after_a_cut_the_whitespace_of_a_json_answer_is_bounded_in_total(server):
    token = server.scripted.token
    said = server.say(
        "<think>abcd" + " " * 300,
        thinking_budget=3,
        max_tokens=120,
        guided_json={"type": "array", "items": {"const": 1}, "minItems": 6},
        logit_bias={token("]"): 5},
    )
    assert (json.loads(said.content), said.finish) == ([1] * 6, "stop")
    assert said.content.count(" ") < 60
