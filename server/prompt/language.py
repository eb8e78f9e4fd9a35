"""Reads from a checkpoint's folder all that concerns its text: tokenizer, template and defaults."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from parsers.formats import FORMATS
from parsers.markers import tags
from parsers.shapes import Format, Thinking
from scheduler.messages import Language
from server.errors import StartError
from server.prompt.renderer import Renderer
from server.prompt.template import Template

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# A base model has no template. This one lets it answer, and /v1/completions needs none.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


@dataclass(frozen=True)
class ModelText:
    language: Language
    renderer: Renderer
    defaults: dict[str, Any]  # for `Sampling`
    has_template: bool


def read_text(
    folder: Path, format: str | None, template_file: Path | None, remote_code: bool
) -> ModelText:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code)
        backend = tokenizer.backend_tokenizer
        config, generation = (
            _read_json(folder / f"{n}.json") for n in ("config", "generation_config")
        )
    except Exception as error:  # transformers raises many kinds
        if "trust_remote_code" in str(error):
            raise StartError(
                "This tokenizer is code. To run it, pass --trust-remote-code."
            ) from error
        raise StartError(f"Cannot load the tokenizer in {folder}: {_line(error)}") from error
    if backend.get_vocab_size(with_added_tokens=False) < 2:
        raise StartError(f"{folder} has no tokenizer.json. Copy the model's tokenizer there.")
    try:
        source = (
            template_file.read_text("utf-8-sig")
            if template_file
            else _own_template(tokenizer, folder)
        )
        template = Template(source or PLAIN_TEMPLATE, tokenizer.special_tokens_map)
    except Exception as error:
        raise StartError(
            f"The chat template fails ({_line(error)}). Pass another with --chat-template."
        ) from error
    added = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
    chosen = (
        FORMATS[format] if format else _with_known_thinking(template.recognise(), template, added)
    )
    ends: set[Any] = {tokenizer.eos_token_id, *map(added.get, chosen.stops)}
    for named in (generation, config, config.get("text_config") or {}):
        if (ids := named.get("eos_token_id")) is not None:
            ends |= set(ids) if isinstance(ids, list) else {ids}
            break
    if not (ends := ends - {None}):
        raise StartError(
            f"The model names no end token. Set eos_token_id in {folder}/generation_config.json."
        )
    renderer = Renderer(backend, template, chosen)
    language = Language(backend.to_str(), frozenset(ends), chosen)
    return ModelText(language, renderer, _defaults(generation), bool(source))


def _own_template(tokenizer: Any, folder: Path) -> str | None:
    source = tokenizer.chat_template or _read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    named = source if isinstance(source, dict) else {"default": source}
    return named.get("tool_use") or named.get("default")


def _with_known_thinking(format: Format, template: Template, added: dict[str, int]) -> Format:
    """A model thinks if its template or vocabulary has the markers. To any other they are text."""
    thinking = format.thinking or Thinking()
    known = any(
        tag in template.source or tag in added for tag in tags((thinking.opener, thinking.closer))
    )
    return replace(format, thinking=thinking if known or format.messages else None)


def _defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None
    }
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults | ({"max_tokens": limit} if (limit := generation.get("max_new_tokens")) else {})


def _read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
