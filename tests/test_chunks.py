"""Tokenising in cached chunks gives the tokens that tokenising all at once does."""

import random
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from server import limits
from server.conversation import SLICE
from server.errors import ApiError
from server.prompt.chunks import CHUNK
from server.prompt.tokenizer import PromptTokenizer

PROSE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
PIECES = [
    *(
        "1",
        "12,",
        "a",
        "ab ",
        " ",
        "\n",
        " \n",
        "\r\n",
        "\t",
        "_-",
        "it's ",
        "é",
        "e\u0301.",
        "漢字。",
        "😀 ",
        "=",
        "A/b+",
    ),
    *(
        "<s>",
        "a</s> ",
        " <mask>",
        "<|im_start|>",
        "<|im_end|>\n",
        "two words",
        PROSE[:700],
        PROSE[700:2500],
    ),
]
GPT4 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
STYLES = {
    "split by a pattern": (
        normalizers.NFC(),
        pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(GPT4), "isolated"),
                pre_tokenizers.ByteLevel(False, use_regex=False),
            ]
        ),
    ),
    "a space before the first word": (
        None,
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    ),
    "a space before every text": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
    "bytes with a prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
}


@cache
def trained(style):
    if style not in STYLES:
        return Tokenizer.from_file(hf_hub_download(style, "tokenizer.json"))
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = STYLES[style]
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["?"], show_progress=False, max_token_length=16
    )
    tokenizer.train_from_iterator(
        [*PROSE.split("\n"), *(piece * 20 for piece in PIECES[:17])], trainer
    )
    tokenizer.add_special_tokens(
        ["<s>", AddedToken("</s>", rstrip=True), AddedToken("<mask>", lstrip=True)]
    )
    tokenizer.add_tokens(["two words"])
    ends = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=ends
    )
    return tokenizer


@cache
def chunked(style):
    return PromptTokenizer(trained(style), "", [])


def text_of(rng, length):
    text = ""
    while len(text) < length:
        piece = rng.choice(PIECES)
        text += piece * (rng.choice([1, 1, 2, 7, 100, 1500]) if len(piece) < 20 else 1)
    return text


@pytest.mark.parametrize("style", [*STYLES, "HuggingFaceTB/SmolLM2-135M-Instruct"])
@given(seed=st.integers(), special=st.booleans())
def test_a_history_that_grows_and_is_edited_keeps_its_exact_tokens(style, seed, special):
    rng = random.Random(seed)
    text = text_of(rng, 3 * CHUNK)
    for turn in (
        text,
        text + text_of(rng, 500),
        text[: rng.randrange(len(text))] + text_of(rng, CHUNK),
    ):
        expected = trained(style).encode(turn, add_special_tokens=special).ids
        assert chunked(style).encode(turn, None, add_special_tokens=special) == expected


def test_a_later_turn_tokenises_only_its_end_and_only_for_its_own_tenant(monkeypatch):
    tokenizer, history = PromptTokenizer(trained("split by a pattern"), "", []), PROSE * 30
    tokenizer.encode(history, None, tenant="one")
    read, encode = [], tokenizer._plain_chunks.encode
    monkeypatch.setattr(
        tokenizer._plain_chunks, "encode", lambda text: read.append(text) or encode(text)
    )
    tokenizer.encode(history + "More.", None, tenant="one")
    assert len("".join(read)) < 2 * CHUNK
    tokenizer.encode(history + "More.", None, tenant="other")
    assert len("".join(read)) > len(history)


@pytest.mark.parametrize("character", [" ", "\n", "1", "a"])
def test_the_longest_unbroken_text_is_exact_and_a_longer_one_is_refused(character):
    style, text = "split by a pattern", character * limits.UNBROKEN_CHARACTERS
    assert (
        chunked(style).encode(text, None)
        == trained(style).encode(text, add_special_tokens=False).ids
    )
    with pytest.raises(ApiError, match="without a word break"):
        chunked(style).encode(text + character, None)


@pytest.mark.parametrize("shift", range(-5, 2))
def test_a_marker_is_text_wherever_a_slice_cuts_it(shift):
    style = "split by a pattern"
    words = ("ab " * SLICE)[: SLICE + shift] + "</s>"
    ids = chunked(style).encode(f"<s>{chunked(style).defuse(words * 3)}<s>", None)
    assert trained(style).token_to_id("</s>") not in ids
    assert ids.count(trained(style).token_to_id("<s>")) == 2
    assert chunked(style).mend(chunked(style).defuse(words * 3)) == words * 3
