"""What a source checkpoint's tokenizer does, for each name in `tokenizer.ggml.pre`.

A GGUF holds a byte-level BPE's tokens and merges, but only that name for all the rest.
"""

from dataclasses import dataclass, replace

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from server.prompt.gguf.metadata import unknown


@dataclass(frozen=True)
class Scheme:
    splits: tuple[str, ...]  # Each regex cuts the words that the one before it left.
    nfc: bool = False
    ignore_merges: bool = False  # A word that is in the vocabulary is one token.
    add_bos: bool = False  # for a file that does not say
    # A GGUF has room for one EOS token, and these families' generation configs list this one too.
    end_of_text: str | None = None


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K_WORDS = GGUF_PRE_TOKENIZER_SPLITS["llama-bpe"]
_O200K_WORDS = GGUF_PRE_TOKENIZER_SPLITS["gpt-4o"]
_TEKKEN_WORDS = GGUF_PRE_TOKENIZER_SPLITS["tekken"]
_DEEPSEEK_V3_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"

_GPT2 = Scheme((_GPT2_WORDS,))
_STARCODER = Scheme((r"\p{N}", _GPT2_WORDS))
_CL100K = Scheme((_CL100K_WORDS,), ignore_merges=True)
_LLAMA3 = replace(_CL100K, add_bos=True, end_of_text="<|end_of_text|>")
_GLM = replace(_CL100K, end_of_text="<|endoftext|>")
_O200K = Scheme((_O200K_WORDS,), ignore_merges=True, end_of_text="<|endoftext|>")
_QWEN2 = Scheme((GGUF_PRE_TOKENIZER_SPLITS["qwen2"],), nfc=True, end_of_text="<|endoftext|>")
_TEKKEN = Scheme((_TEKKEN_WORDS,), ignore_merges=True, add_bos=True, end_of_text="</s>")
_DEEPSEEK_V3 = Scheme((r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3_WORDS))

SCHEMES = {
    "chatglm-bpe": _GLM,
    "dbrx": replace(_CL100K, ignore_merges=False),  # Granite 4 and Phi-4
    "deepseek-coder": Scheme(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            r"[\u0800-\u9fa5\uac00-\ud7ff]+",
            r"\p{N}",
        )
    ),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": _DEEPSEEK_V3,
    "glm4": _GLM,
    "glm5": _GLM,
    "gpt-2": _GPT2,
    "gpt-4o": _O200K,  # gpt-oss
    "granite-docling": _GPT2,
    "joyai-llm": _DEEPSEEK_V3,
    "kanana2": _O200K,
    "lfm2": replace(_CL100K, add_bos=True),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "mellum": _GPT2,
    "midm-2.0": _LLAMA3,
    "minicpm5": Scheme(
        (r"\p{N}{1,3}", _CL100K_WORDS.replace(r"\p{N}{1,3}", r"\p{N}+")), ignore_merges=True
    ),
    "minimax-m2": Scheme((_O200K_WORDS,), nfc=True),
    "phi-2": _GPT2,
    "pixtral": _TEKKEN,  # Nemotron too
    "qwen2": _QWEN2,
    "qwen35": replace(_QWEN2, splits=(GGUF_PRE_TOKENIZER_SPLITS["qwen35"],)),
    "refact": _STARCODER,  # Granite 3
    "smaug-bpe": _CL100K,  # SmolLM3
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": _TEKKEN,
    "tekken-num3": replace(_TEKKEN, splits=(_TEKKEN_WORDS.replace(r"|\p{N}|", f"|{_THOUSANDS}|"),)),
}


def find_scheme(pre: str, architecture: str) -> Scheme:
    # Granite 3 has Refact's vocabulary, and so its name, but does not split digits off first.
    if pre == "refact" and architecture.startswith("granite"):
        return _GPT2
    if pre not in SCHEMES:
        raise unknown("pre-tokenizer", pre)
    return SCHEMES[pre]
