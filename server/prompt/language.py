"""Puts together all that concerns a model's text: tokenizer, template, format and defaults."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parsers.derivation.recognition import recognise
from parsers.formats import FORMATS
from parsers.shapes import Format, strings
from parsers.transitions import Phase, starting_phase
from scheduler.messages import Language
from server.errors import StartError, one_line
from server.prompt.config import TextConfig
from server.prompt.folder import read_folder
from server.prompt.probes import USER_TURN, Probes
from server.prompt.renderer import Renderer
from server.prompt.template import Template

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
    folder: Path,
    format: str | None,
    template_file: Path | None,
    remote_code: bool,
    gguf_metadata: dict[str, Any] | None = None,
) -> ModelText:
    if gguf_metadata is None:
        config = read_folder(folder, remote_code)
    else:
        from server.prompt.gguf.text import read_metadata  # The `gguf` package is slow to import.

        config = read_metadata(gguf_metadata)
    tokenizer = config.tokenizer
    probes = _probe_templates(config, template_file)
    added = {token.content: id_ for id_, token in tokenizer.get_added_tokens_decoder().items()}
    specimens = probes[0].specimens
    chosen, doubt = recognise(
        specimens, probes[0].template.source, added, FORMATS.get(format or "")
    )
    ends = config.ends | {added[stop] for stop in chosen.stops if stop in added}
    own = _reply_markers(chosen)
    ends |= {added[text] for text in config.likely_ends if text not in own}
    if not ends:
        raise StartError(
            f"The model names no end token. Set eos_token_id in {folder}/generation_config.json."
        )
    renderer = Renderer(tokenizer, chosen, *probes)
    turn_ends = frozenset(_turn_tokens(tokenizer, specimens.handovers, own) - ends)
    language = Language(tokenizer.to_str(), frozenset(ends), chosen, turn_ends)
    has_template = any(each.template.source != PLAIN_TEMPLATE for each in probes)
    return ModelText(
        language, renderer, config.defaults, has_template, doubt, _thinks(chosen, probes[-1])
    )


def _probe_templates(config: TextConfig, file: Path | None) -> list[Probes]:
    """The template for requests with tools and then, if it is another, the one for the rest."""
    try:
        sources = [file.read_text("utf-8-sig")] if file else config.templates
        return [
            Probes(Template(source or PLAIN_TEMPLATE, config.named_tokens))
            for source in sources or [PLAIN_TEMPLATE]
        ]
    except Exception as error:
        which = f"chat template {file}" if file else "chat template"
        raise StartError(
            f"The {which} fails ({one_line(error)}). Pass another with --chat-template."
        ) from error


def _thinks(format: Format, probes: Probes) -> str:
    if not format.thinking:
        return "no"
    default, on, off = (probes.render([USER_TURN], thinking) for thinking in (None, True, False))
    if format.messages or (on == off and starting_phase(format, on, False) is Phase.THINKING):
        return "yes"
    if on == off:  # A vocabulary may have the tags though the model was never trained on them.
        return "if it chooses" if format.thinking.opener.strip() in probes.template.source else "no"
    return "on request" if default == off else "by default"


def _reply_markers(format: Format) -> str:
    """All that the format writes within a reply."""
    return "\0".join(strings(replace(format, dropped=(), stops=(), other_speakers=())))


def _turn_tokens(tokenizer: Any, handovers: str, own: str) -> set[int]:
    """The control tokens that the template writes between speakers, and the model never should."""
    return {
        id_
        for id_, token in tokenizer.get_added_tokens_decoder().items()
        if (token.special or {*"|｜"} & {*token.content})
        and token.content in handovers
        and token.content.strip() not in own
    }
