"""Reads the tokenizer, templates and defaults in a transformers checkpoint's folder."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, GPT2Tokenizer
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from server.errors import StartError, one_line
from server.prompt.config import TextConfig

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_folder(folder: Path, remote_code: bool) -> TextConfig:
    try:
        tokenizer = _load_tokenizer(folder, remote_code)
        backend = tokenizer.backend_tokenizer
        templates = _templates(tokenizer, folder)
        config, generation = (
            _read_json(folder / f"{n}.json") for n in ("config", "generation_config")
        )
    except Exception as error:  # transformers raises many kinds
        if "trust_remote_code" in str(error):
            raise StartError(
                "This tokenizer is code. To run it, pass --trust-remote-code."
            ) from error
        raise StartError(f"Cannot load the tokenizer in {folder}: {one_line(error)}") from error
    if backend.get_vocab_size(with_added_tokens=False) < 2:
        raise StartError(
            f"{folder} has no tokenizer.json, tekken.json or tokenizer.model. Copy one there."
        )
    ends = {tokenizer.eos_token_id, *_end_tokens(generation, config)} - {None}
    return TextConfig(backend, tokenizer.special_tokens_map, templates, ends, _defaults(generation))


def _load_tokenizer(folder: Path, remote_code: bool) -> Any:
    if (folder / "tekken.json").is_file() and not (folder / "tokenizer.json").is_file():
        tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"))
        tokenizer.add_bos_token = True  # Mistral's own encoder does, and the conversion does not.
        return tokenizer
    # transformers would otherwise prefer mistral-common's backend, which has no template.
    tokenizer = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=remote_code, mistral_format=False
    )
    if type(tokenizer) is GPT2Tokenizer and (file := folder / "tokenizer.json").is_file():
        # That class splits text as GPT-2 does, whatever the file says. SmolLM2 splits off digits.
        tokenizer.backend_tokenizer.pre_tokenizer = Tokenizer.from_file(str(file)).pre_tokenizer
    return tokenizer


def _templates(tokenizer: Any, folder: Path) -> list[str]:
    source = tokenizer.chat_template or _read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    named: dict[str, Any] = source if isinstance(source, dict) else {"default": source}
    return [named[name] for name in ("tool_use", "default") if named.get(name)]


def _end_tokens(generation: dict[str, Any], config: dict[str, Any]) -> list[int]:
    for named in (generation, config, config.get("text_config") or {}):
        if (ids := named.get("eos_token_id")) is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def _defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None
    }
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults | ({"max_tokens": limit} if (limit := generation.get("max_new_tokens")) else {})


def _read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}
