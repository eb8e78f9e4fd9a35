"""The fields that every dialect shares. Their descriptions are what /docs shows."""

from typing import Annotated, Any, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from parsers.cancellation import checkpoint
from scheduler.messages import Mode
from server import limits

T = TypeVar("T")
# Without this, a list of half a million wrong items would be worth as many errors.
ListOf = Annotated[list[T], Field(fail_fast=True)]


class Wire(BaseModel):
    """Unknown fields are ignored, and null means the same as absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        checkpoint()
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Stops = Annotated[
    ListOf[Annotated[str, Field(max_length=limits.STOP_LENGTH)]],
    Field(max_length=limits.STOPS),
    BeforeValidator(listed, json_schema_input_type=list[str] | str),
]


def _unlimited_as_none(value: Any) -> Any:
    """LM Studio's and llama.cpp's clients send -1 for no limit."""
    return None if value == -1 else value


Unlimited = BeforeValidator(_unlimited_as_none)
TokenLimit = Annotated[Annotated[int, Field(ge=1)] | None, Unlimited]
TokenLimitOrZero = Annotated[Annotated[int, Field(ge=0)] | None, Unlimited]
Bias = Annotated[float, Field(ge=-100, le=100)]


class Options(Wire):
    model: str | None = Field(None, description="Any value reaches the one loaded model.")
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(
        None, ge=-1, description="Keep the k likeliest tokens; 0 or -1 keeps all."
    )
    min_p: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Drop tokens below this share of the likeliest one's probability.",
    )
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None,
        ge=0.01,
        le=100,
        validation_alias=AliasChoices("repetition_penalty", "repeat_penalty"),
        description="Divides the logits of tokens in the prompt or the reply so far.",
    )
    logit_bias: dict[int, Bias] = Field({}, max_length=limits.LOGIT_BIASES, fail_fast=True)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = []
    stop_token_ids: ListOf[int] = Field(
        [], max_length=limits.LOGIT_BIASES, description="Tokens that end the reply, unshown."
    )
    min_tokens: int = Field(0, ge=0, description="The reply cannot end before this many tokens.")
    ignore_eos: bool = Field(False, description="Go on past the model's end-of-turn token.")
    cache_salt: str = Field(
        "",
        max_length=1024,
        description="Cached prefixes and drafts are shared only under one salt.",
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")
    thinking_budget: int | None = Field(
        None,
        ge=0,
        validation_alias=AliasChoices("thinking_budget", "thinking_token_budget"),
        description="Close the thought after this many tokens.",
    )
    steering: Mode | None = Field(
        None, description="Whether steering acts, only reports in `interventions`, or is off."
    )
    loop_bias: float | None = Field(
        None, ge=0, le=100, description="How far a tool loop lowers the logit of a call's opener."
    )
    polling_tools: ListOf[str] = Field(
        [],
        max_length=limits.TOOLS,
        description="Tools whose unchanged results mean waiting, not a loop.",
    )
