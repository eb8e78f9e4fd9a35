"""Every field that constrains a reply's content. Each is honoured on every route, or refused."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from parsers.schemas import ANY_OBJECT, Answer
from server import bodies
from server.errors import ApiError, unsupported
from server.options import ListOf, Options, Wire

SchemaOrText = dict[str, Any] | str
Choices = Annotated[ListOf[str], Field(min_length=1)]
Refused = Annotated[Any, Field(description="Cannot be honoured, so it is a 400.")]
_GRAMMAR = "a grammar (use `response_format`, `guided_regex` or `guided_choice`)"
_REFUSED = {
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf", "structural_tag"), _GRAMMAR),
    "guided_whitespace_pattern": "a pattern for JSON's whitespace",
    **dict.fromkeys(("bad_words", "allowed_token_ids"), "a list of words (use `logit_bias`)"),
}


class JsonSchema(Wire):
    shape: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class AnswerFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    spec: JsonSchema | None = Field(default=None, alias="json_schema")

    def answer(self, field: str) -> Answer | None:
        spec = self.spec or self
        if self.type == "text":
            return None
        if spec.shape is not None:
            return Answer(spec.shape, spec.strict, field=field)
        if self.type == "json_schema":
            raise ApiError(f"`{field}` is of type json_schema, but has no `schema`.", field)
        return Answer(ANY_OBJECT, field=field)


class StructuredOutputs(Wire):
    """vLLM's."""

    shape: SchemaOrText | None = Field(default=None, alias="json")
    regex: str = ""
    choice: Choices | None = None
    json_object: bool = False
    grammar: Any = None
    structural_tag: Any = None
    whitespace_pattern: Any = None


class Constrained(Options):
    response_format: AnswerFormat = AnswerFormat()
    structured_outputs: StructuredOutputs = Field(
        StructuredOutputs(), description="One of `json`, `json_object`, `regex` and `choice`."
    )
    guided_json: SchemaOrText | None = Field(None, description="The content is JSON that fits.")
    json_schema: SchemaOrText | None = Field(None, description="The same as `guided_json`.")
    guided_regex: str = Field("", description="The whole content matches this.")
    regex: str = Field("", description="The same as `guided_regex`.")
    guided_choice: Choices | None = Field(None, description="The content is one of these.")
    grammar: Refused = None
    guided_grammar: Refused = None
    ebnf: Refused = None
    structural_tag: Refused = None
    guided_whitespace_pattern: Refused = None
    bad_words: Refused = None
    allowed_token_ids: Refused = None

    def answer(self, own: Answer | None = None) -> Answer | None:
        """`own` is what the dialect's own field asks for."""
        for field, what in _REFUSED.items():
            if getattr(self, field):
                raise unsupported(field, what)
        for field in ("grammar", "structural_tag", "whitespace_pattern"):
            if getattr(self.structured_outputs, field):
                what = _REFUSED.get(field) or _REFUSED[f"guided_{field}"]
                raise unsupported(f"structured_outputs.{field}", what)
        answers = [answer for answer in (own, *self._answers()) if answer]
        if len(answers) > 1:
            first, second = (answer.field for answer in answers[:2])
            raise ApiError(f"`{first}` and `{second}` both constrain the reply. Send one.", second)
        return answers[0] if answers else None

    def _answers(self) -> Iterator[Answer | None]:
        nested = self.structured_outputs
        yield self.response_format.answer("response_format")
        if nested.json_object:
            yield Answer(ANY_OBJECT, field="structured_outputs")
        for field, schema in (
            ("guided_json", self.guided_json),
            ("json_schema", self.json_schema),
            ("structured_outputs", nested.shape),
        ):
            if schema is not None:
                yield Answer(_as_schema(schema, field), strict=True, field=field)
        for field, regex in (
            ("guided_regex", self.guided_regex),
            ("regex", self.regex),
            ("structured_outputs", nested.regex),
        ):
            if regex:
                yield _text({"pattern": whole_match(regex)}, field)
        for field, choices in (
            ("guided_choice", self.guided_choice),
            ("structured_outputs", nested.choice),
        ):
            if choices:
                yield _text({"enum": choices}, field)


def whole_match(regex: str) -> str:
    """As a schema's `pattern`, which would otherwise match anywhere."""
    is_anchored = regex.endswith("$") and not regex.endswith("\\$")
    return f"^(?:{regex[: -1 if is_anchored else None].removeprefix('^')})$"


def _text(limits: dict[str, Any], field: str) -> Answer:
    return Answer({"type": "string"} | limits, strict=True, quoted=False, field=field)


def _as_schema(schema: SchemaOrText, field: str) -> Any:
    if not isinstance(schema, str):
        return schema
    try:
        return bodies.parse(schema.encode())
    except ApiError as error:
        raise ApiError(f"`{field}` must be a JSON Schema, or the text of one.", field) from error
