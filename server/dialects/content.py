"""A message's content, in the parts and blocks of every dialect, as text."""

import base64
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, TypeAdapter, ValidationError, model_validator

from server.conversation import Omission, as_json
from server.options import ListOf, Wire

THOUGHTS = ("thinking", "reasoning", "redacted_thinking")  # types of part
_TEXTS = ("text", "input_text", "output_text", "refusal")
_NEEDED_WHOLE = (*_TEXTS, "tool_use", "tool_result")  # A fault in one of these is a 400.


class Part(Wire):
    """The fields of rarer parts are left loose, since a strange one must not fail a history."""

    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: Any = ""
    content: Any = None
    source: Any = None
    title: Any = None
    context: Any = None
    file: Any = None
    file_data: Any = None
    filename: Any = None
    resource: Any = None
    tool_name: Any = None

    @model_validator(mode="wrap")
    @classmethod
    def _unknown_if_strange(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        """A part that we do not know gets a placeholder, whatever its other fields hold."""
        if isinstance(data, dict) and not data.keys() & {"type", "text"}:
            return validate({"type": "unknown"})
        try:
            return validate(data)
        except ValidationError:
            if not isinstance(data, dict) or str(data.get("type", "text")) in _NEEDED_WHOLE:
                raise
            return validate({"type": str(data["type"])})

    @property
    def thought(self) -> str:
        """Mistral's API nests parts in a thought."""
        parts = (part for part in as_parts(self.thinking or self.text) if isinstance(part, dict))
        return "".join(str(part.get("text", "")) for part in parts) if self.type in THOUGHTS else ""


def as_parts(content: Any) -> Any:
    items = content if isinstance(content, list) else [content]
    parts: list[Any] = []
    for is_text, group in groupby(items, lambda item: isinstance(item, str)):
        run = list(group)
        # Bare strings are joined now, as they would be later. A part for each would be costly.
        parts += [{"type": "text", "text": "\n".join(run)}] if is_text else run
    return parts


Parts = Annotated[ListOf[Part], BeforeValidator(as_parts, json_schema_input_type=list[Part] | str)]
_PARTS = TypeAdapter[list[Part]](Parts)


def result_parts(content: Any) -> list[Part]:
    """A tool may return any JSON. What is not made of parts is shown as that JSON."""
    if content is None:
        return []
    is_object = isinstance(content, dict) and content.get("type") not in _TEXTS
    if not is_object and all(map(_is_part, as_parts(content))):
        with suppress(ValidationError):
            return _PARTS.validate_python(content)
    return [Part(text=as_json(content))]


def _is_part(item: Any) -> bool:
    """A tool's own records may well have a field called `text`, and no other may be lost."""
    if not isinstance(item, dict):
        return False
    if "type" not in item:
        return item.keys() == {"text"}
    return item["type"] not in _TEXTS or bool(item.keys() & {"text", "refusal"})


class Text(NamedTuple):
    text: str
    omitted: tuple[Omission, ...]


def read_parts(parts: list[Any], field: str, skipped: tuple[str, ...] = ()) -> Text:
    """Thoughts are left out, and so are the types in `skipped`, which the caller reads."""
    texts, omitted = [], list[Omission]()
    for index, part in enumerate(parts):
        if part.type not in (*THOUGHTS, *skipped):
            text, more = _read_part(part, f"{field}[{index}]")
            texts.append(text)
            omitted += more
    return Text("\n".join(texts), tuple(omitted))


def placeholder(field: str, kind: str, noun: str = "content") -> Text:
    what = f"{noun} of type {kind!r:.50}"
    return Text(f"[{kind:.50} omitted: the model cannot read it]", (Omission(field, what),))


def _read_part(part: Part, field: str) -> Text:
    match part:
        case Part(type=kind) if kind in _TEXTS:
            return Text(part.text or part.refusal, ())
        case Part(type="document", source={"type": "text", "data": str(text)}):
            return _titled(Text(text, ()), part.title, part.context)
        case Part(type="document", source={"media_type": str(media), "data": str(data)}) if (
            decoded := _text_file(f"data:{media};base64,{data}")
        ) is not None:
            return _titled(Text(decoded, ()), part.title, part.context)
        case Part(type="document", source={"type": "content", "content": content}):
            body = read_parts(result_parts(content), f"{field}.source.content")
            return _titled(body, part.title, part.context)
        case Part(type="search_result" | "compaction"):
            body = read_parts(result_parts(part.content), f"{field}.content")
            return _titled(body, part.title, part.source)
        case Part(type="resource", resource={"text": str(text)}):
            return _titled(Text(text, ()), part.resource.get("uri"))
        case Part(type="tool_reference", tool_name=str(name)):
            return Text(describe_tool_change(name, available=True), ())
        case (
            Part(type="file", file={"file_data": str(url)})
            | Part(type="input_file", file_data=str(url))
        ) if (text_file := _text_file(url)) is not None:
            return _titled(Text(text_file, ()), (part.file or {}).get("filename", part.filename))
    return placeholder(field, part.type)


def describe_tool_change(name: str, *, available: bool) -> str:
    return f"The tool `{name}` is {'now' if available else 'no longer'} available."


def _titled(body: Text, *headings: Any) -> Text:
    lines = [heading for heading in headings if isinstance(heading, str) and heading]
    return body._replace(text="\n".join([*lines, body.text]))


def _text_file(url: str) -> str | None:
    header, _, data = url.partition(";base64,")
    if not header.startswith(("data:text/", "data:application/json")):
        return None
    try:
        return base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        return None
