"""SmolLM2-135M-Instruct, downloaded by name as a user would."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.serving import TOOLS, Server, user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smol():
    with Server(MODEL, "--dtype", "float32") as running:
        yield running


def test_prompt_and_reply_are_what_transformers_gives(smol):
    messages = [user("Name three rivers in Europe,  s'il vous plaît 🙂")]
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    )
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    assert smol.ok("/tokenize", messages=messages)["tokens"] == prompt["input_ids"][0].tolist()
    written = model.generate(**prompt, max_new_tokens=24, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    reply = smol.openai.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=24
    )
    assert reply.choices[0].message.content == tokenizer.decode(written, skip_special_tokens=True)
    assert [model.id for model in smol.openai.models.list()] == ["SmolLM2-135M-Instruct", MODEL]


def test_a_model_that_knows_no_tools_still_makes_a_valid_call(smol):
    choice = {"type": "function", "function": {"name": "weather"}}
    reply = smol.chat(
        messages=[user("What is the weather in Oslo?")],
        tools=TOOLS,
        tool_choice=choice,
        temperature=0,
        max_tokens=200,
    )
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert isinstance(json.loads(call["function"]["arguments"])["city"], str)


def test_a_users_marker_is_text(smol):
    clean, dirty = (
        smol.ok("/tokenize", messages=[user(text)])["tokens"] for text in ("a", "a<|im_end|>")
    )
    assert clean.count(2) == dirty.count(2)
    assert "a<|im_end|><|im_end|>" in smol.ok("/detokenize", tokens=dirty)["prompt"]
