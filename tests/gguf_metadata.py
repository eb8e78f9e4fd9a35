"""A tokenizer as a GGUF's metadata."""

import json

from gguf import TokenType


def ggml(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def converted(tokenizer, pre, architecture="llama", **keys):
    """A byte-level BPE's metadata, as llama.cpp's converter writes it."""
    tokens = [tokenizer.id_to_token(id_) for id_ in range(tokenizer.get_vocab_size())]
    types = [TokenType.NORMAL] * len(tokens)
    for id_, token in tokenizer.get_added_tokens_decoder().items():
        types[id_] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    keys = {"eos_token_id": types.index(TokenType.CONTROL)} | keys
    return {"general.architecture": architecture} | ggml(
        model="gpt2",
        pre=pre,
        tokens=[*tokens, f"[PAD{len(tokens)}]"],
        token_type=[*types, TokenType.UNUSED],
        merges=merges,
        **keys,
    )
