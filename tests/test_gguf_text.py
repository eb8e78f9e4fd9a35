"""A GGUF's metadata gives its source checkpoint's token ids, prompt and end tokens."""

import json
import unicodedata
from functools import cache
from importlib.resources import files
from pathlib import Path

import pytest
from gguf import TokenType
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from parsers.formats import FORMATS
from parsers.vocabulary import Vocabulary
from runtime.weights.gguf.header import read_header
from server.errors import StartError
from server.prompt.gguf.text import read_metadata
from server.prompt.language import read_text
from server.prompt.tokenizer import PromptTokenizer
from tests.checkpoints import END, TEMPLATE, byte_tokenizer
from tests.gguf_metadata import converted, ggml
from tests.templates import source

VOCABULARIES = Path(__file__).parents[1] / ".venv/vocabularies"
MISTRAL = files("mistral_common") / "data"
MANY = settings(max_examples=150)
PIECES = [
    *("The", "parser", "reads", "I'M", "don't", "camelCase", "HTTPServer", "def f(x):", "=>", "//"),
    *(
        " ",
        "  ",
        " " * 9,
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\u00a0",
        "7",
        "2024",
        "1234567",
        "3.14",
        "½",
    ),
    *(
        "漢字",
        "かな",
        "한글",
        "привет",
        "हिन्दी",
        "é",
        "e\u0301",
        "🦙",
        "👩‍👩‍👧",
        "<",
        ">",
        "|",
        "[",
        "/",
    ),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=20).map("".join)


def converted_sentencepiece(model):
    ids = range(model.vocab_size())

    def kind(id_):
        if model.is_control(id_) or model.is_unknown(id_):
            return TokenType.CONTROL
        return TokenType.BYTE if model.is_byte(id_) else TokenType.NORMAL

    return ggml(
        model="llama",
        tokens=[model.id_to_piece(id_) for id_ in ids],
        scores=[model.get_score(id_) for id_ in ids],
        token_type=[kind(id_) for id_ in ids],
        bos_token_id=model.bos_id(),
        eos_token_id=model.eos_id(),
    )


@cache
def published(name):
    if not (file := VOCABULARIES / f"ggml-vocab-{name}.gguf").is_file():
        pytest.skip("run `make .venv/vocabularies`")
    return read_header(file).metadata


@cache
def rebuilt(name):
    return read_metadata(published(name)).tokenizer


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def small(markers=(), template=TEMPLATE, pre="gpt-2", **named):
    tokenizer = byte_tokenizer(markers)
    ids = {f"{name}_token_id": tokenizer.token_to_id(text) for name, text in named.items()}
    return converted(tokenizer, pre, **ids) | {"tokenizer.chat_template": template}


def text_of(metadata, template_file=None):
    return read_text(Path(), None, template_file, False, metadata)


@pytest.mark.parametrize(
    "name",
    "deepseek-coder gemma-4 gpt-2 llama-bpe llama-spm phi-3 qwen2 qwen35 refact starcoder".split(),
)
def test_the_ids_that_llama_cpp_expects(name):
    tokenizer, stem = rebuilt(name), VOCABULARIES / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{stem}.out").read_text().split("\n")
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=False):
        # Here llama.cpp differs from transformers, which the tests below follow.
        if name == "llama-spm" and text.startswith(" "):
            continue
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue
        assert encode(tokenizer, text) == [int(id_) for id_ in line.split()], text


@pytest.mark.parametrize(
    ("model", "pre", "architecture"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm", "llama"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe", "smollm3"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact", "granitemoe"),
    ],
)
def test_the_ids_of_a_tokenizer_json(model, pre, architecture):
    own = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer = read_metadata(converted(own, pre, architecture)).tokenizer
    assert tokenizer.get_vocab() == own.get_vocab()
    added = st.sampled_from([token.content for token in own.get_added_tokens_decoder().values()])

    @MANY
    @given(TEXTS, added, TEXTS)
    def check(before, token, after):
        assert encode(tokenizer, before + token + after) == encode(own, before + token + after)

    check()


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)]
)
def test_the_ids_of_qwen_in_transformers(name, kind):
    model = json.loads(rebuilt(name).to_str())["model"]
    own = kind(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])

    @MANY
    @given(TEXTS)
    def check(text):
        assert encode(rebuilt(name), text) == own.encode(text)

    check()


def test_the_ids_of_tekken():
    file = MISTRAL / "tekken_240718.json"
    own, backend = Tekkenizer.from_file(file), convert_tekken_tokenizer(str(file)).backend_tokenizer
    tokenizer = read_metadata(converted(backend, "tekken", bos_token_id=own.bos_id)).tokenizer

    @MANY
    @given(TEXTS)
    def check(text):
        assert tokenizer.encode(text).ids == own.encode(text, bos=True, eos=False)

    check()


@pytest.mark.parametrize("has_scores", [True, False])
def test_the_ids_of_sentencepiece(has_scores):
    own = SentencePieceProcessor(str(MISTRAL / "mistral_instruct_tokenizer_240323.model.v3"))
    metadata = converted_sentencepiece(own)
    if not has_scores:  # Then the runs of spaces, whose scores are out of order, merge otherwise.
        metadata |= ggml(scores=[-1000.0] * own.vocab_size())
    tokenizer = read_metadata(metadata).tokenizer

    @MANY
    @given(TEXTS.map(lambda text: "A" + (text if has_scores else " ".join(text.split()))))
    def check(text):
        assert tokenizer.encode(text).ids == own.encode(text, add_bos=True)
        assert tokenizer.decode(encode(tokenizer, text)) == text.replace("▁", " ")

    check()


def test_gemma_3s_scores_give_the_merges_that_gemma_4_lists():
    """The two share a vocabulary. Gemma 3's file has its blanks and tags as user-defined tokens."""
    metadata = published("gemma-4")
    tokens = metadata["tokenizer.ggml.tokens"]
    blanks = {id_ for id_, text in enumerate(tokens) if not text.strip("▁\n\t") and text != "▁"}
    types = metadata["tokenizer.ggml.token_type"]
    gemma3 = metadata | ggml(
        model="llama",
        merges=None,
        tokens=[t.replace("▁", " ") if i in blanks else t for i, t in enumerate(tokens)],
        token_type=[TokenType.USER_DEFINED if i in blanks else t for i, t in enumerate(types)],
        scores=[-1000.0 if id_ in blanks else -float(id_) for id_ in range(len(tokens))],
    )
    tokenizer = read_metadata(gemma3).tokenizer

    @MANY
    @given(TEXTS)
    def check(text):
        assert tokenizer.encode(text).ids == rebuilt("gemma-4").encode(text).ids

    check()


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "phi-3"])
def test_the_parser_and_the_chunks_read_it(name):
    tokenizer = rebuilt(name)
    size = len(published(name)["tokenizer.ggml.tokens"])
    vocabulary = Vocabulary(tokenizer.to_str(), size, {2}, FORMATS["hermes"])
    text = "".join(PIECES) * 40
    ids = PromptTokenizer(tokenizer, "", []).encode(text, None)
    assert ids == encode(tokenizer, text)
    decoder = vocabulary.decoder()
    assert "".join(map(decoder.decode, ids)) == text
    assert vocabulary.guidance.decode_str(vocabulary.guidance.tokenize_str("é 漢")) == "é 漢"


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.NORMAL])
@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_no_merge_makes_a_control_token_of_a_users_text(model, kind):
    marker = "<|u|>"
    tokens = ["</s>", marker, "<", "|", "u", ">", "<|", "|>", "<|u", "▁"]
    metadata = ggml(
        model=model,
        pre="deepseek-coder",
        tokens=tokens,
        token_type=[TokenType.CONTROL, kind] + [TokenType.NORMAL] * 8,
        merges=["< |", "| >", "<| u", "<|u |>"],
        eos_token_id=0,
        add_space_prefix=False,
    )
    tokenizer = read_metadata(metadata).tokenizer
    tokenizer.pre_tokenizer = None  # No split comes to its aid.
    prompts = PromptTokenizer(tokenizer, marker, [])
    ids = prompts.encode(marker + prompts.defuse(marker), None)
    assert [tokens[id_] for id_ in ids] == [marker, "<|u", "|>"]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-v3", "getName|'s| |123|456|7|漢字かな|x|.py"),
        ("gpt-4o", "get|Name's| |123|456|7|漢字かなx|.py"),
        ("minicpm5", "getName|'s| |123|456|7|漢字かなx|.py"),
        ("pixtral", "get|Name|'s| |1|2|3|4|5|6|7|漢字かなx|.py"),
        ("tekken-num3", "get|Name|'s| |1|234|567|漢字かなx|.py"),
    ],
)
def test_the_words_of_schemes_that_have_no_published_vocabulary_here(pre, words):
    text, splitter = words.replace("|", ""), read_metadata(small(pre=pre)).tokenizer.pre_tokenizer
    assert "|".join(text[a:b] for _, (a, b) in splitter.pre_tokenize_str(text)) == words


def test_phi_3s_markers_swallow_the_blanks_after_them():
    tokenizer = rebuilt("phi-3")
    assert encode(tokenizer, "<|user|>\nHi") == encode(tokenizer, "<|user|>Hi")
    assert encode(tokenizer, "<s>\nHi") != encode(tokenizer, "<s>Hi")


@pytest.mark.parametrize(
    ("template", "pre", "named", "ends", "others"),
    [
        ("Qwen-Qwen3-0.6B", "qwen2", {}, [END, "<|endoftext|>"], ["<|eot_id|>"]),
        ("HuggingFaceTB-SmolLM3-3B", "smaug-bpe", {}, [END], ["<|eot_id|>", "<|end_of_text|>"]),
        ("google-gemma-2-2b-it", "gpt-2", {"eos": "<eos>"}, ["<eos>", "<end_of_turn>"], []),
        ("microsoft-Phi-3.5-mini-instruct", "gpt-2", {"eos": "</s>"}, ["</s>", "<|end|>"], []),
        ("Qwen-Qwen3-0.6B", "gpt-2", {"eot": "<a>", "eom": "<b>"}, [END, "<a>", "<b>"], []),
        (
            "meta-llama-Llama-3.1-8B-Instruct",
            "llama-bpe",
            {"eos": "<|eot_id|>", "bos": "<|begin_of_text|>"},
            ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
            ["<|begin_of_text|>"],
        ),
        (
            "openai-gpt-oss-120b",
            "gpt-4o",
            {"eos": "<|return|>", "eot": "<|end|>"},
            ["<|return|>", "<|call|>", "<|endoftext|>"],
            ["<|end|>", "<|start|>", "<|channel|>", "<|message|>"],
        ),
    ],
)
def test_the_end_tokens_are_those_of_the_sources_generation_config(
    template, pre, named, ends, others
):
    metadata = small([*ends, *others], source(f"{template}.jinja"), pre, **named)
    tokens = metadata["tokenizer.ggml.tokens"]
    assert {tokens[id_] for id_ in text_of(metadata).language.ends} == set(ends)


def test_templates_and_defaults(tmp_path):
    metadata = small(bos="<|im_start|>", template="{{ bos_token }}plain" + TEMPLATE) | {
        "tokenizer.chat_template.tool_use": "{{ eos_token }}tools" + TEMPLATE,
        "general.sampling.temp": 0.6000000238418579,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.0499999523162842,
        "general.sampling.mirostat": 1,
    }
    config = read_metadata(metadata)
    assert config.defaults == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert [template[15:20] for template in config.templates] == ["tools", "plain"]
    assert config.named_tokens == {"bos_token": "<|im_start|>", "eos_token": END}
    assert not text_of(small(template="")).has_template
    (file := tmp_path / "template.jinja").write_text(TEMPLATE)
    assert text_of(small(template="{% broken"), file).has_template


@pytest.mark.parametrize(
    ("pre", "keys", "expected"),
    [
        ("gpt-2", {}, "a"),
        ("llama-bpe", {}, "<|im_start|>a"),
        ("llama-bpe", {"add_bos_token": False, "add_eos_token": True}, f"a{END}"),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(pre, keys, expected):
    tokenizer = read_metadata(small(pre=pre, bos="<|im_start|>") | ggml(**keys)).tokenizer
    assert "".join(map(tokenizer.id_to_token, tokenizer.encode("a").ids)) == expected


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (ggml(pre="new\x1b[2J"), r"pre-tokenizer, 'new\x1b[2J'"),
        (ggml(model="t5"), "tokenizer, 't5'"),
        (ggml(merges=["a zz"]), "the merge 'a zz'"),
        (ggml(token_type=[1]), "differ in number"),
        (ggml(eos_token_id=10**6), "end token"),
        (ggml(tokens="abc"), "tokenizer.ggml.tokens"),
        ({"general.sampling.temp": float("nan")}, "general.sampling.temp"),
        ({"tokenizer.chat_template": "{{ ''.__class__.__mro__ }}"}, "unsafe"),
        ({"tokenizer.chat_template": "{{ raise_exception('\x1b[2Jno') }}"}, "fails ([2Jno)"),
    ],
)
def test_what_is_unknown_or_damaged_is_named(changes, reason):
    with pytest.raises(StartError) as caught:
        text_of(small() | changes)
    assert reason in str(caught.value)


VALUES = st.integers(-2, 300) | st.floats() | st.booleans() | st.text(max_size=4)


@settings(max_examples=400)
@given(st.sampled_from(["gpt2", "llama", "gemma4"]), st.data())
def test_any_damaged_value_is_refused_in_one_line_or_leaves_the_ids_in_place(model, data):
    metadata = small(bos="<|im_start|>") | ggml(model=model, merges=[], add_bos_token=True)
    metadata |= ggml(scores=[0.0] * len(metadata["tokenizer.ggml.tokens"]))
    key = data.draw(st.sampled_from(sorted(metadata)))
    if isinstance(items := metadata[key], list) and items and data.draw(st.booleans()):
        items[data.draw(st.integers(0, len(items) - 1))] = data.draw(VALUES)
    else:
        metadata[key] = data.draw(VALUES | st.lists(VALUES, max_size=3))
    try:
        tokenizer = read_metadata(metadata).tokenizer
    except StartError as error:
        assert str(error).isprintable()
    else:
        tokens = metadata["tokenizer.ggml.tokens"]
        assert all(tokens[id_] == t.replace("▁", " ") for t, id_ in tokenizer.get_vocab().items())
