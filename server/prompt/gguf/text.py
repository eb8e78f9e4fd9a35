"""Reads the tokenizer, templates and defaults in a GGUF's metadata."""

from typing import Any

from tokenizers import Tokenizer

from server.prompt.config import TextConfig
from server.prompt.gguf.metadata import TokenizerMetadata, parse_metadata
from server.prompt.gguf.schemes import find_scheme
from server.prompt.gguf.tokenizer import build_tokenizer

# A source's generation config lists several end tokens, of which a GGUF often keeps only one. A
# format's `stops` bring back those that follow a call, and these are the ones that end an answer.
END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|eot|>", "[e~[")
SENTENCEPIECE_END_OF_TEXT = ("<eos>", "<|endoftext|>")  # Gemma's and Phi-3's


def read_metadata(gguf_metadata: dict[str, Any]) -> TextConfig:
    metadata, sampling = parse_metadata(gguf_metadata)
    tokenizer = build_tokenizer(metadata)
    named_tokens = {f"{name}_token": metadata.tokens[i] for name, i in metadata.named_ids().items()}
    templates = [source for source in (metadata.tool_template, metadata.template) if source]
    return TextConfig(
        tokenizer,
        named_tokens,
        templates,
        ends={metadata.eos},
        defaults=sampling.model_dump(exclude_none=True),
        likely_ends=_likely_ends(metadata, tokenizer, "".join(templates)),
    )


def _likely_ends(metadata: TokenizerMetadata, tokenizer: Tokenizer, templates: str) -> set[str]:
    # A vocabulary may hold another family's end of turn, which its own template never writes.
    texts: set[str | None] = {text for text in END_OF_TURN if text in templates or not templates}
    if metadata.model == "gpt2":
        texts.add(find_scheme(metadata.pre, metadata.architecture).end_of_text)
    else:
        texts.update(SENTENCEPIECE_END_OF_TEXT)
    added = tokenizer.get_added_tokens_decoder()
    return {
        token.content
        for id_, token in added.items()
        if id_ in (metadata.eot, metadata.eom) or token.content in texts
    }
