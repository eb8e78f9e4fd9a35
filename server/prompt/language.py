"""Reads from a checkpoint's folder all that concerns its text: tokenizer, template and defaults."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from parsers.derivation.recognition import recognise
from parsers.formats import FORMATS
from parsers.shapes import Format, strings
from parsers.transitions import Phase, starting_phase
from scheduler.messages import Language
from server.errors import StartError
from server.prompt.probes import USER_TURN, Probes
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
    doubt: str | None  # why the model's calls may not be read
    thinks: str  # in the words of the banner


def read_text(
    folder: Path, format: str | None, template_file: Path | None, remote_code: bool
) -> ModelText:
    try:
        tokenizer = _load_tokenizer(folder, remote_code)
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
        raise StartError(
            f"{folder} has no tokenizer.json, tekken.json or tokenizer.model. Copy one there."
        )
    try:
        sources = (
            [template_file.read_text("utf-8-sig")]
            if template_file
            else _own_templates(tokenizer, folder)
        )
        named_tokens = tokenizer.special_tokens_map
        probes = [Probes(Template(s or PLAIN_TEMPLATE, named_tokens)) for s in sources]
    except Exception as error:
        which = f"chat template {template_file}" if template_file else "chat template"
        raise StartError(
            f"The {which} fails ({_line(error)}). Pass another with --chat-template."
        ) from error
    added = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
    specimens = probes[0].specimens
    chosen, doubt = recognise(
        specimens, probes[0].template.source, added, FORMATS.get(format or "")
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
    renderer = Renderer(backend, chosen, *probes)
    turn_ends = frozenset(_turn_tokens(backend, specimens.handovers, chosen) - ends)
    language = Language(backend.to_str(), frozenset(ends), chosen, turn_ends)
    return ModelText(
        language, renderer, _defaults(generation), any(sources), doubt, _thinks(chosen, probes[-1])
    )


def _load_tokenizer(folder: Path, remote_code: bool) -> Any:
    if (folder / "tekken.json").is_file() and not (folder / "tokenizer.json").is_file():
        tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"))
        tokenizer.add_bos_token = True  # Mistral's own encoder does, and the conversion does not.
        return tokenizer
    # transformers would otherwise prefer mistral-common's backend, which has no template.
    return AutoTokenizer.from_pretrained(
        folder, trust_remote_code=remote_code, mistral_format=False
    )


def _thinks(format: Format, probes: Probes) -> str:
    if not format.thinking:
        return "no"
    default, on, off = (probes.render([USER_TURN], thinking) for thinking in (None, True, False))
    if format.messages or (on == off and starting_phase(format, on, False) is Phase.THINKING):
        return "yes"
    if on == off:  # A vocabulary may have the tags though the model was never trained on them.
        return "if it chooses" if format.thinking.opener.strip() in probes.template.source else "no"
    return "on request" if default == off else "by default"


def _own_templates(tokenizer: Any, folder: Path) -> list[str | None]:
    """The template for requests with tools and then, if it is another, the one for the rest."""
    source = tokenizer.chat_template or _read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    named = source if isinstance(source, dict) else {"default": source}
    return [named[name] for name in ("tool_use", "default") if named.get(name)] or [None]


def _turn_tokens(tokenizer: Any, handovers: str, format: Format) -> set[int]:
    """The control tokens that the template writes between speakers, and the model never should."""
    own = "\0".join(strings(replace(format, dropped=(), stops=(), other_speakers=())))
    return {
        id_
        for id_, token in tokenizer.get_added_tokens_decoder().items()
        if (token.special or {*"|｜"} & {*token.content})
        and token.content in handovers
        and token.content.strip() not in own
    }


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
