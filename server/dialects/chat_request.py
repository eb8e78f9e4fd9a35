"""The body of /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from parsers.schemas import Tool
from server import limits
from server.conversation import Conversation, Message, PastCall, Role, ToolChoice
from server.dialects.constraints import Constrained
from server.dialects.content import Parts, placeholder, read_parts, result_parts
from server.dialects.parts import AsText, Effort, Function, custom_arguments, custom_tool
from server.errors import ApiError, unsupported
from server.options import ListOf, TokenLimit, Wire
from server.preparation import Asked

_ROLES: dict[str, Role] = {"developer": "system", "function": "tool"}


class CalledFunction(Wire):
    name: str = ""
    arguments: AsText = "{}"


class Custom(Wire):
    """A custom tool, or a call to one."""

    name: str = ""
    description: str = ""
    format: dict[str, Any] = {}
    input: Any = ""


class ToolCall(Wire):
    id: AsText = ""
    function: CalledFunction = CalledFunction()
    custom: Custom | None = None

    def past(self) -> PastCall:
        if self.custom:
            return PastCall(self.id, self.custom.name, custom_arguments(self.custom.input))
        return PastCall(self.id, self.function.name, self.function.arguments)


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = []
    reasoning: AsText = Field("", description="An earlier reply's thought.")
    reasoning_content: AsText = Field("", description="The same as `reasoning`.")
    refusal: str = ""
    tool_calls: ListOf[ToolCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: AsText = ""
    name: str = ""
    audio: Any = None

    @model_validator(mode="before")
    @classmethod
    def _with_any_result(cls, data: Any) -> Any:
        is_result = isinstance(data, dict) and data.get("role") in ("tool", "function")
        if is_result and not isinstance(data.get("content"), str):
            return data | {"content": result_parts(data.get("content"))}
        return data

    def message(self, field: str) -> Message:
        text, omitted = read_parts(self.content, f"{field}.content")
        if self.audio:
            stand_in, more = placeholder(f"{field}.audio", "audio")
            text, omitted = text or stand_in, omitted + more
        legacy = [ToolCall(function=self.function_call)] if self.function_call else []
        return Message(
            _ROLES.get(self.role) or self.role,  # type: ignore[arg-type]
            text or self.refusal,
            self.reasoning or self.reasoning_content or "".join(p.thought for p in self.content),
            tuple(c.past() for c in self.tool_calls or legacy) if self.role == "assistant" else (),
            self.tool_call_id,
            self.name,
            omitted,
        )


class ChatTool(Custom):
    """Some clients write a custom tool's fields beside its type, as in the Responses API."""

    type: str = "function"
    function: Function | None = None
    custom: Custom | None = None

    def tool(self, field: str) -> Tool:
        if self.type == "custom":
            custom = self.custom or self
            return custom_tool(custom.name, custom.description, custom.format)
        if self.type != "function":
            raise unsupported(
                f"{field}.type", f"a tool of type {self.type!r:.50} in chat completions"
            )
        if not self.function:
            raise ApiError(f"`{field}.function` is missing.", f"{field}.function")
        return self.function.tool()


class AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[ChatTool]


class NamedChoice(Wire):
    function: CalledFunction | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None


class StreamOptions(Wire):
    include_usage: bool = False


class Prediction(Wire):
    content: Parts = []


class ChatRequest(Constrained):
    messages: ListOf[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: ListOf[ChatTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    functions: ListOf[Function] = Field([], max_length=limits.TOOLS)
    function_call: Literal["auto", "none"] | CalledFunction = "auto"
    parallel_tool_calls: bool = True
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    n: int = Field(1, ge=1, le=limits.CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: Effort | Annotated[float, Field(ge=0, lt=1)] | None = None
    prediction: Prediction = Prediction()
    modalities: ListOf[str] = []
    audio: Any = None
    web_search_options: Any = None
    continue_final_message: bool = Field(False, description="Go on writing the last message.")

    @property
    def legacy(self) -> bool:
        return bool(self.functions) and not self.tools

    @property
    def custom_tools(self) -> set[str]:
        return {(tool.custom or tool).name for tool in self.tools if tool.type == "custom"}

    def conversation(self) -> Conversation:
        # Each would change the answer, so ignoring it would be a silent fault.
        if self.audio is not None:
            raise unsupported("audio", "audio output")
        if self.web_search_options is not None:
            raise unsupported("web_search_options", "web search")
        if other := set(self.modalities) - {"text"}:
            raise unsupported("modalities", f"{min(other)!r:.50} output")
        tools = [tool.tool(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        return Conversation(
            [message.message(f"messages[{index}]") for index, message in enumerate(self.messages)],
            tools or [function.tool() for function in self.functions],
            self._choice(),
            self.parallel_tool_calls and not self.legacy,
            self.answer(),
            self.reasoning_effort,
            continued=self.continue_final_message,
        )

    def asked(self, owner: str) -> Asked:
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        prediction = read_parts(self.prediction.content, "prediction.content").text
        return Asked(
            self, owner, self.max_completion_tokens or self.max_tokens, self.n, logprobs, prediction
        )

    def _choice(self) -> ToolChoice:
        match self.tool_choice or self.function_call:
            case "auto" | "none" | "required" as mode:
                return ToolChoice(mode)
            case (
                CalledFunction(name=name)
                | NamedChoice(function=CalledFunction(name=name))
                | NamedChoice(custom=Custom(name=name))
            ):
                return ToolChoice("required", (name,), single=True)
            case NamedChoice(allowed_tools=AllowedTools(mode=mode, tools=tools)):
                return ToolChoice(
                    mode, tuple(tool.tool("tool_choice.allowed_tools.tools").name for tool in tools)
                )
        raise ApiError("`tool_choice` needs a `function` or `allowed_tools`.", "tool_choice")
