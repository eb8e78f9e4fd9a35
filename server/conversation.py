"""The one form that every API's request is translated into."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

from parsers.cancellation import checkpoint
from parsers.patterns import NAME_CHARACTERS
from parsers.schemas import Answer, Schema, SchemaError, Tool
from parsers.schemas.normal import normalise
from server import limits
from server.errors import ApiError, invalid_schema, unsupported

Role = Literal["system", "user", "assistant", "tool"]
NO_PARAMETERS = {"type": "object", "properties": {}}
SLICE = 1 << 16  # of a huge text, so that no one call keeps the GIL for long
_NAME = re.compile(f"{NAME_CHARACTERS}{{1,{limits.TOOL_NAME}}}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Omission(NamedTuple):
    """Something in a message that the model cannot take. A placeholder stands for it."""

    field: str
    what: str
    refusable: bool = True  # It may be a person's, who can take it out and ask again.


class Adjustment(NamedTuple):
    """A way in which the request that was served differs from the one that was sent."""

    kind: Literal["placeholder", "relaxed_schema", "truncation"]
    param: str
    reason: str


class PastCall(NamedTuple):
    id: str
    name: str
    arguments: str  # as the client sent them, which need not be JSON


class Message(NamedTuple):
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str = ""  # of the call that a tool message answers
    name: str = ""
    omitted: tuple[Omission, ...] = ()


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the tools that may be called, if not all
    single: bool = False  # naming one tool asks for one call


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    choice: ToolChoice = ToolChoice()
    parallel: bool = True
    answer: Answer | None = None
    effort: str | float | None = None
    thinking: bool | None = None  # None leaves it to the template
    continued: bool = False  # the reply goes on from the last message
    deferred: frozenset[str] = frozenset()  # tools that may be called, but are not yet shown
    truncate: bool = False  # the oldest rounds may be dropped to fit the context

    @property
    def shown_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if tool.name not in self.deferred]

    @property
    def placeholders(self) -> list[Adjustment]:
        omissions = (omission for message in self.messages for omission in message.omitted)
        return [
            Adjustment("placeholder", omission.field, f"The model cannot take {omission.what}.")
            for omission in islice(omissions, limits.ADJUSTMENTS)
        ]

    @property
    def callable_tools(self) -> list[Tool]:
        mode, names, _ = self.choice
        return [t for t in self.tools if mode != "none" and (names is None or t.name in names)]

    def check_length(self) -> None:
        if not 0 < len(self.messages) <= limits.MESSAGES:
            raise ApiError(f"`messages`: there must be 1 to {limits.MESSAGES} of them.", "messages")

    def check(self) -> None:
        if not self.truncate:  # Otherwise only the messages that stay are counted.
            self.check_length()
        if len(self.tools) > limits.TOOLS:
            raise ApiError(f"`tools`: there may be {limits.TOOLS} at most.", "tools")
        schemas = [tool.parameters for tool in self.tools], self.answer and self.answer.schema
        if len(json.dumps(schemas)) > limits.SCHEMA_BYTES:
            raise ApiError(
                f"The schemas are larger than {limits.SCHEMA_BYTES} bytes in all.", "tools"
            )
        self._check_tools()
        self._check_newest_message()
        if self.answer:
            _check_schema(
                self.answer.schema, "The schema of the response format", self.answer.field
            )
        if self.continued and (self.answer or self.choice.mode == "required"):
            raise ApiError(
                "A final assistant message cannot be continued under a schema.", "messages"
            )

    def _check_newest_message(self) -> None:
        """A client sends its history again with every turn, so to refuse an older message would
        end the session. So would refusing a tool's picture, which some clients send as the user.
        """
        spoken = [message for message in self.messages if message.role != "system"]
        before = next((m.role for m in reversed(spoken) if m.role != "user"), None)
        if spoken and spoken[-1].role == "user" and before != "tool":
            for omission in spoken[-1].omitted:
                if omission.refusable:
                    raise unsupported(omission.field, omission.what)

    def _check_tools(self) -> None:
        names: set[str] = set()
        for tool in self.tools:
            if not _NAME.fullmatch(tool.name) or not tool.name.isprintable():
                raise ApiError(
                    f"`tools`: the name {tool.name!r:.200} must have 1 to {limits.TOOL_NAME} "
                    "characters, with no spaces, quotes, brackets or any of = , ; \\",
                    "tools",
                )
            if tool.name in names:
                summary = "`tools`: two have one name."
                raise ApiError(f"`tools`: two are called `{tool.name}`.", "tools", summary=summary)
            names.add(tool.name)
            if tool.strict:
                _check_schema(tool.parameters, f"The schema of tool `{tool.name}`", "tools")
        if missing := [name for name in self.choice.names or () if name not in names]:
            raise ApiError(
                f"`tool_choice` names {missing[0]!r:.200}, which is not in `tools`.", "tool_choice"
            )
        if self.choice.mode == "required" and not self.callable_tools:
            raise ApiError(
                "`tool_choice` requires a call, but there are no `tools`.", "tool_choice"
            )


def _check_schema(schema: Schema, subject: str, param: str) -> None:
    try:
        normalise(schema, strict=False)
    except SchemaError as error:
        raise invalid_schema(f"{subject} is invalid: {error}.", param, error) from error


def well_formed(text: str) -> str:
    """A client that cuts text by UTF-16 units can leave half a character, which is no text."""
    try:
        text.encode()  # This finds one far faster than the pattern does.
    except UnicodeEncodeError:
        return "".join(_SURROGATE.sub("\ufffd", part) for part in slices(text))
    return text


def slices(text: str) -> Iterator[str]:
    for start in range(0, len(text), SLICE):
        checkpoint()
        yield text[start : start + SLICE]


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
