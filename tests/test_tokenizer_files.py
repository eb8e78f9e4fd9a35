"""Checkpoints whose tokenizer is in another file than tokenizer.json."""

import base64
import json
from pathlib import Path

import sentencepiece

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
    save_random(make_config("mistral"), tmp_path)
    pieces = [bytes([byte]) for byte in range(256)] + [b"Th", b"The"]
    specials = [
        "<unk>",
        "<s>",
        "</s>",
        "[INST]",
        "[/INST]",
        *(f"<SPECIAL_{n}>" for n in range(5, 11)),
        "<pad>",
    ]
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|\s+|.",
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": len(pieces) + len(specials),
            "default_num_special_tokens": len(specials),
            "version": "v7",
        },
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(p).decode()} for n, p in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": n, "token_str": s, "is_control": True} for n, s in enumerate(specials)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    with Server(tmp_path) as server:
        check_serving(server, [1, *(len(specials) + rank for rank in [257, *TEXT[3:].encode()])])
