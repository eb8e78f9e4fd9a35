"""The formats that have names, for `--format` and for what no chat template shows.

A template's markers are derived from the template itself (see `parsers/derivation`). An entry here
adds what is learnt only from its models: the other ways in which they write a call, whether a call
ends a thought, and where they stop.
"""

from dataclasses import replace

from parsers.shapes import (
    JSON,
    PYTHON,
    Envelope,
    Format,
    Frame,
    Keywords,
    Literals,
    Messages,
    Named,
    Routing,
    Tags,
    Thinking,
    Wrapping,
)

ENVELOPE = (Envelope(),)
PYTHON_CALL = (Named("{name}", Keywords()),)
CALL_ENDS_THOUGHT = Thinking(ended_by_call=True)


def _function_xml(opener: str, closer: str, padding: str) -> Frame:
    tags = Tags("\n<parameter={key}>", "</parameter>", padding)
    bodies = Named("<function={name}>", tags, end="\n</function>"), Envelope()
    return Frame(opener, bodies, closer, padding="\n")


def _invoke(prefix: str, lead: str = "", tail: str = "") -> tuple[Named]:
    tags = Tags(f'\n<{prefix}parameter name="{{key}}">', f"</{prefix}parameter>")
    return (Named(f'{lead}<{prefix}invoke name="{{name}}">', tags, f"\n</{prefix}invoke>", tail),)


def _dsml(section: str, prefix: str = "｜DSML｜") -> Frame:
    (body,) = _invoke(prefix)
    head = f'\n<{prefix}parameter name="{{key}}" string="{{type}}">'
    tags = Tags(head, f"</{prefix}parameter>", flags=("true", "false"), whole=("", ""))
    bodies = (replace(body, arguments=tags),)
    return Frame(
        f"<{prefix}{section}>", bodies, f"</{prefix}{section}>", separator="\n", padding="\n"
    )


def _glm(gap: str) -> tuple[Frame]:
    tags = Tags(f"{gap}<arg_key>{{key}}</arg_key>{gap}<arg_value>", "</arg_value>")
    return (Frame("<tool_call>", (Named("{name}", tags, tail=gap),), "</tool_call>"),)


def _deepseek(head: str, tail: str, separator: str) -> tuple[Frame]:
    body = Named(f"<｜tool▁call▁begin｜>{head}", JSON, tail=f"{tail}<｜tool▁call▁end｜>")
    return (Frame("<｜tool▁calls▁begin｜>", (body,), "<｜tool▁calls▁end｜>", separator=separator),)


def _gemma(opener: str, closer: str, fence: str) -> tuple[Frame]:
    return (Frame(opener, (Named("call:{name}", Literals(fence=fence)),), closer),)


_KIMI_K2_CALL = Named(
    "<|tool_call_begin|>·⟦functions.⟧{name}:{number}·<|tool_call_argument_begin|>",
    JSON,
    tail="·<|tool_call_end|>",
)
_KIMI_K3_CALL = Named(
    '<|open|>call tool="{name}"⟦ index="{number}"⟧<|sep|>',
    Tags(
        '·<|open|>argument key="{key}" type="{type}"<|sep|>',
        "<|close|>argument<|sep|>",
        escaped_keys=True,
        whole=('<|open|>json type="object"<|sep|>', "·<|close|>json<|sep|>"),
    ),
    end="·<|close|>call<|sep|>",
)
_STEP3_CALL = _invoke(
    "steptml:", "<｜tool_call_begin｜>function<｜tool_sep｜>·", "·<｜tool_call_end｜>"
)
_HARMONY_TYPE = "⟦·<|constrain|>·json⟧⟦ json⟧<|message|>"

_CATALOGUE = (
    Format("hermes", (Frame("<tool_call>", ENVELOPE, "</tool_call>", padding="\n"),)),
    Format("smollm2", (Frame("<tool_call>", ENVELOPE, "</tool_call>", listed=True),), None),
    Format("qwen_xml", (_function_xml("<tool_call>", "</tool_call>", "\n"),), CALL_ENDS_THOUGHT),
    Format(
        "seed_oss",
        (_function_xml("<seed:tool_call>", "</seed:tool_call>", ""),),
        Thinking("<seed:think>", "</seed:think>"),
    ),
    Format("glm45", _glm("\n"), stops=("<|observation|>", "<|user|>")),
    Format("glm47", _glm("·"), CALL_ENDS_THOUGHT, stops=("<|observation|>", "<|user|>")),
    Format(
        "inkling",
        (
            Frame(
                "<|content_invoke_tool_json|>",
                (Envelope(argument_keys=("args",), exact=True),),
                "<|end_message|>",
            ),
        ),
        Thinking("<|content_thinking|>", "<|end_message|>", True, ("<|content_text|>",)),
        Messages(
            starts=("<|message_model|>",),
            ends=("<|end_message|>", "<|content_model_end_sampling|>"),
            between="<|end_message|><|message_model|>",
            unsupported="<|content_invoke_tool_text|>",
        ),
        Wrapping(
            before_thought="⟦<|message_model|>⟧",
            before_answer="⟦<|message_model|>⟧<|content_text|>",
            before_call="⟦<|message_model|>{name}⟧⟦<|message_model|>⟧",
            after="⟦<|end_message|>⟧",
        ),
        dropped=(
            *("<|endoftext|>", "<|message_user|>", "<|message_system|>", "<|message_tool|>"),
            *("<|content_image|>", "<|content_audio_input|>", "<|content_tool_error|>"),
            *("<|content_xml|>", "<|audio_end|>"),
        ),
        stops=("<|content_model_end_sampling|>",),
    ),
    Format("lfm2", (Frame("<|tool_call_start|>", PYTHON_CALL, "<|tool_call_end|>", listed=True),)),
    Format(
        "pythonic",
        (Frame("", PYTHON_CALL, listed=True),),
        None,
        wrapping=Wrapping(before_call="⟦<|python_start|>⟧", after="⟦<|python_end|>⟧"),
        dropped=("<|python_start|>", "<|python_end|>"),
    ),
    Format("olmo3", (Frame("<function_calls>", PYTHON_CALL, "</function_calls>", separator="\n"),)),
    Format(
        "sarashina",
        (
            Frame("<|tool_calls|>", (Envelope(literals=PYTHON),), listed=True),
            Frame("", (Envelope(literals=PYTHON),), listed=True, only_first=True),
        ),
        None,
    ),
    Format(
        "mistral",
        (Frame("[TOOL_CALLS]", (Named("{name}⟦[CALL_ID]{id}⟧[ARGS]", JSON), Envelope())),),
        Thinking("[THINK]", "[/THINK]"),
        dropped=("[CALL_ID]", "[ARGS]"),
        ids="{nine}",
    ),
    Format(
        "llama3_json",
        (Frame("", (Envelope(argument_keys=("parameters", "arguments")),), separator="·;·"),),
        None,
        wrapping=Wrapping(before_call="⟦<|python_tag|>⟧"),
        dropped=("<|python_tag|>",),
        stops=("<|eot_id|>", "<|eom_id|>"),
    ),
    Format("json", (Frame("", ENVELOPE, listed=True),)),
    Format(
        "granite",
        tuple(Frame(opener, ENVELOPE, listed=True) for opener in ("<|tool_call|>", "<tool_call>")),
        wrapping=Wrapping(before_answer="⟦<response>⟧", after="⟦</response>⟧"),
        dropped=("<response>", "</response>"),
    ),
    Format(
        "apertus",
        (Frame("<|tools_prefix|>", (Envelope(name_keys=()),), "<|tools_suffix|>", listed=True),),
        Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
        stops=("<|assistant_end|>",),
    ),
    Format("deepseek_v3", _deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```·", "\n")),
    Format("deepseek_v31", _deepseek("{name}<｜tool▁sep｜>", "·", "·")),
    Format(
        "deepseek_dsml",
        (_dsml("function_calls"), _dsml("tool_calls"), _dsml("calls", "｜DSML｜ ")),
    ),
    Format(
        "kimi_k2",
        (
            Frame(
                "<|tool_calls_section_begin|>",
                (_KIMI_K2_CALL,),
                "<|tool_calls_section_end|>",
                separator="·",
            ),
        ),
        ids="functions.{name}:{count}",
    ),
    Format(
        "kimi_k3",
        (Frame("<|open|>tools<|sep|>", (_KIMI_K3_CALL,), "<|close|>tools<|sep|>", separator="·"),),
        Thinking(
            "<|open|>think<|sep|>", "<|close|>think<|sep|>", True, ("<|open|>response<|sep|>",)
        ),
        wrapping=Wrapping(
            before_answer="⟦<|open|>response<|sep|>⟧",
            before_call="⟦<|open|>response<|sep|>⟧⟦<|close|>response<|sep|>⟧",
            after="⟦<|close|>response<|sep|>⟧⟦<|close|>message<|sep|>⟧",
        ),
        dropped=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        stops=("<|end_of_msg|>",),
    ),
    Format(
        "minimax_m2",
        (Frame("<minimax:tool_call>", _invoke(""), "</minimax:tool_call>", False, "\n", "\n"),),
    ),
    Format(
        "step3",
        (Frame("<｜tool_calls_begin｜>", _STEP3_CALL, "<｜tool_calls_end｜>", False, "\n", "\n"),),
    ),
    Format(
        "harmony",
        (Frame("", (Named("", JSON),)),),
        Thinking("<|channel|>analysis<|message|>", "<|end|>"),
        Messages(
            starts=("<|start|>", "<|channel|>"),
            ends=("<|end|>", "<|call|>", "<|return|>"),
            between="<|end|><|start|>assistant",
            routing=Routing(
                end="<|message|>",
                thought="analysis",
                user="user",
                prefix="functions.",
                call_headers=(
                    f"<|channel|>commentary to=functions.{{name}}{_HARMONY_TYPE}",
                    f"<|channel|>analysis to=functions.{{name}}{_HARMONY_TYPE}",
                    f" to=functions.{{name}}<|channel|>commentary{_HARMONY_TYPE}",
                ),
                aside="<|channel|>commentary<|message|>",
            ),
        ),
        Wrapping(before_answer=f"<|channel|>final{_HARMONY_TYPE}", after="⟦<|end|>⟧"),
        stops=("<|call|>", "<|return|>"),
    ),
    Format(
        "atem",
        (
            Frame(
                "<atem:function_calls>",
                _invoke("atem:"),
                "</atem:function_calls>",
                False,
                "\n",
                "\n",
            ),
        ),
        Thinking(" to=self<|message|>", "<|eom|>"),
        Messages(
            starts=("<|start|>",),
            ends=("<|eom|>", "<|eot|>"),
            between="<|eom|><|start|>assistant",
            routing=Routing("<|message|>", "self", "user", "", (" to={name}<|message|>",)),
        ),
        Wrapping(before_answer="⟦ to=user⟧<|message|>", after="⟦<|eom|>⟧"),
        stops=("<|eot|>",),
    ),
    Format(
        "gemma",
        _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
        None,
        stops=("<start_function_response>", "<end_of_turn>"),
    ),
    Format(
        "gemma4",
        _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
        Thinking("<|channel>thought\n", "<channel|>"),
        stops=("<turn|>", "<|tool_response>"),
    ),
    Format(
        "cohere",
        (
            Frame(
                "<|START_ACTION|>",
                (Envelope(("tool_name",), ("parameters",)),),
                "<|END_ACTION|>",
                listed=True,
            ),
        ),
        Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
        wrapping=Wrapping(
            before_answer="⟦<|START_RESPONSE|>⟧⟦<|START_TEXT|>⟧",
            after="⟦<|END_RESPONSE|>⟧⟦<|END_TEXT|>⟧",
        ),
        dropped=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
)
FORMATS = {entry.name: entry for entry in _CATALOGUE}

# LFM2's templates write no past call and do not mention its markers, so nothing can be derived.
# Each of these is looked for in the template's source and among the tokenizer's added tokens.
HINTS = dict.fromkeys(("<|tool_call_start|>", "<|tool_list_start|>", "keep_past_thinking"), "lfm2")
