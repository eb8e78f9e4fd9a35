"""The body of /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from parsers.schemas import Tool
from server import limits
from server.conversation import Conversation, Message, PastCall, Role, ToolChoice
from server.dialects.parts import (
    AnswerFormat,
    Arguments,
    Effort,
    Function,
    JsonSchema,
    Parts,
    text_of,
)
from server.errors import ApiError, unsupported
from server.options import Count, Options, Wire
from server.preparation import Asked

_ROLES: dict[str, Role] = {"developer": "system", "function": "tool"}
# Each would change the answer, so ignoring it would be a silent fault.
_REFUSED = {
    "audio": "audio output",
    "web_search_options": "web search",
    **dict.fromkeys(
        (
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
            "structured_outputs",
            "grammar",
        ),
        "this way to constrain output (use `response_format`)",
    ),
}


class CalledFunction(Wire):
    name: str = ""
    arguments: Arguments = "{}"


class ToolCall(Wire):
    id: str = ""
    function: CalledFunction


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = []
    reasoning: str = Field("", description="An earlier reply's thought.")
    reasoning_content: str = Field("", description="The same as `reasoning`.")
    refusal: str = ""
    tool_calls: list[ToolCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: str = ""
    name: str = ""
    audio: Any = None

    def message(self, field: str) -> Message:
        if self.audio:
            raise unsupported(f"{field}.audio", "audio")
        legacy = [ToolCall(function=self.function_call)] if self.function_call else []
        calls = (
            PastCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or legacy
        )
        return Message(
            _ROLES.get(self.role) or self.role,  # type: ignore[arg-type]
            text_of(self.content, f"{field}.content") or self.refusal,
            self.reasoning or self.reasoning_content or "".join(p.thought for p in self.content),
            tuple(calls) if self.role == "assistant" else (),
            self.tool_call_id,
            self.name,
        )


class ChatTool(Wire):
    type: str = "function"
    function: Function | None = None

    def tool(self, field: str) -> Tool:
        if self.type != "function":
            raise unsupported(
                f"{field}.type", f"a tool of type {self.type!r:.50} in chat completions"
            )
        if not self.function:
            raise ApiError(f"`{field}.function` is missing.", f"{field}.function")
        return self.function.tool()


class AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class NamedChoice(Wire):
    function: CalledFunction | None = None
    allowed_tools: AllowedTools | None = None


class ResponseFormat(AnswerFormat):
    spec: JsonSchema | None = Field(default=None, alias="json_schema")


class StreamOptions(Wire):
    include_usage: bool = False


class Prediction(Wire):
    content: Parts = []


class ChatRequest(Options):
    model_config = Options.model_config | {"extra": "allow"}

    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: list[ChatTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    functions: list[Function] = Field([], max_length=limits.TOOLS)
    function_call: Literal["auto", "none"] | CalledFunction = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: int = Field(1, ge=1, le=limits.CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: Effort | Annotated[float, Field(ge=0, lt=1)] | None = None
    prediction: Prediction = Prediction()
    modalities: list[str] = []
    continue_final_message: bool = Field(False, description="Go on writing the last message.")

    @property
    def legacy(self) -> bool:
        return bool(self.functions) and not self.tools

    def conversation(self) -> Conversation:
        for field, what in _REFUSED.items():
            if (self.model_extra or {}).get(field) is not None:
                raise unsupported(field, what)
        if other := set(self.modalities) - {"text"}:
            raise unsupported("modalities", f"{min(other)!r:.50} output")
        tools = [tool.tool(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        return Conversation(
            [message.message(f"messages[{index}]") for index, message in enumerate(self.messages)],
            tools or [function.tool() for function in self.functions],
            self._choice(),
            self.parallel_tool_calls and not self.legacy,
            self.response_format.answer("response_format", self.response_format.spec),
            self.reasoning_effort,
            continued=self.continue_final_message,
        )

    def asked(self, owner: str) -> Asked:
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        prediction = text_of(self.prediction.content, "prediction.content")
        return Asked(
            self, owner, self.max_completion_tokens or self.max_tokens, self.n, logprobs, prediction
        )

    def _choice(self) -> ToolChoice:
        match self.tool_choice or self.function_call:
            case "auto" | "none" | "required" as mode:
                return ToolChoice(mode)
            case CalledFunction(name=name) | NamedChoice(function=CalledFunction(name=name)):
                return ToolChoice("required", (name,), single=True)
            case NamedChoice(allowed_tools=AllowedTools(mode=mode, tools=tools)):
                return ToolChoice(
                    mode, tuple(tool.tool("tool_choice.allowed_tools.tools").name for tool in tools)
                )
        raise ApiError("`tool_choice` needs a `function` or `allowed_tools`.", "tool_choice")
