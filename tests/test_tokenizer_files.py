"""Checkpoints whose tokenizer takes more to load than `AutoTokenizer`."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import sentencepiece
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import Tokenizer

from server.download import locate
from server.prompt.language import read_text
from tests.checkpoints import byte_tokenizer, save_tokenizer
from tests.families import make_config, save_random
from tests.serving import Server, answer, user

PROSE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
TEXT = "The parser reads é and 漢."


def check_serving(server, expected):
    tokens = server.ok("/tokenize", prompt=TEXT)["tokens"]
    assert tokens == expected
    assert server.ok("/detokenize", tokens=tokens[1:])["prompt"] == TEXT
    reply = server.chat(messages=[user("Hi")], response_format=answer({"enum": ["é 漢"]}))
    assert json.loads(reply["choices"][0]["message"]["content"]) == "é 漢"


def test_a_sentencepiece_model(tmp_path):
    save_random(make_config("llama", vocab_size=600), tmp_path)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.vocab").unlink()
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    with Server(tmp_path) as server:
        check_serving(server, own.encode(TEXT, add_bos=True))


def test_a_tekken_file(tmp_path):
    """It is Mistral Nemo's, which mistral-common carries."""
    save_random(make_config("mistral", vocab_size=131_072), tmp_path)
    shutil.copy(files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json")
    own = Tekkenizer.from_file(tmp_path / "tekken.json")
    with Server(tmp_path) as server:
        check_serving(server, own.encode(TEXT, bos=True, eos=False))
        assert "format   mistral\n" in server.log
    # With a tokenizer.json as well, transformers would choose a backend that we cannot use.
    save_tokenizer(tmp_path, byte_tokenizer())
    assert read_text(tmp_path, None, None, False).has_template


def test_smollm2_splits_text_as_its_tokenizer_json_says():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    own = Tokenizer.from_file(str(folder / "tokenizer.json"))
    served = Tokenizer.from_str(read_text(folder, None, None, False).language.tokenizer)
    text = "Steps:\n\n1. x =    2"
    assert served.encode(text).ids == own.encode(text).ids
