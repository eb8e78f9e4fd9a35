"""The keys of a GGUF that concern its text, checked for the types that they should have."""

from typing import Annotated, Any, Literal, Self

from gguf import Keys
from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError, model_validator

from server.errors import StartError, one_line
from server.options import ListOf

MODELS = ("gpt2", "llama", "gemma4")  # byte-level BPE, SentencePiece, and Gemma 4's own
_KEYS = Keys.Tokenizer
TokenId = Annotated[int, Field(ge=0)]
# A float32 holds 0.6 as 0.6000000238.
Setting = Annotated[float, Field(ge=0, allow_inf_nan=False), AfterValidator(lambda x: round(x, 6))]


class SamplingDefaults(BaseModel):
    """The names are those of `Sampling`."""

    temperature: Setting | None = Field(None, validation_alias=Keys.General.SAMPLING_TEMP)
    top_p: Setting | None = Field(None, validation_alias=Keys.General.SAMPLING_TOP_P, le=1)
    top_k: int | None = Field(None, validation_alias=Keys.General.SAMPLING_TOP_K, ge=-1)
    min_p: Setting | None = Field(None, validation_alias=Keys.General.SAMPLING_MIN_P, le=1)
    repetition_penalty: Setting | None = Field(
        None, validation_alias=Keys.General.SAMPLING_PENALTY_REPEAT, gt=0
    )


class TokenizerMetadata(BaseModel):
    architecture: str = Field("", validation_alias=Keys.General.ARCHITECTURE)
    model: str = Field(validation_alias=_KEYS.MODEL)
    pre: str = Field("default", validation_alias=_KEYS.PRE)
    tokens: ListOf[str] = Field(validation_alias=_KEYS.LIST)
    types: ListOf[int] = Field(validation_alias=_KEYS.TOKEN_TYPE)
    scores: ListOf[FiniteFloat] | None = Field(None, validation_alias=_KEYS.SCORES)
    merges: ListOf[str] | None = Field(None, validation_alias=_KEYS.MERGES)
    bos: TokenId | None = Field(None, validation_alias=_KEYS.BOS_ID)
    eos: TokenId = Field(validation_alias=_KEYS.EOS_ID)
    eot: TokenId | None = Field(None, validation_alias=_KEYS.EOT_ID)
    eom: TokenId | None = Field(None, validation_alias=_KEYS.EOM_ID)
    unk: TokenId | None = Field(None, validation_alias=_KEYS.UNK_ID)
    pad: TokenId | None = Field(None, validation_alias=_KEYS.PAD_ID)
    add_bos: bool | None = Field(None, validation_alias=_KEYS.ADD_BOS)
    add_eos: bool = Field(False, validation_alias=_KEYS.ADD_EOS)
    add_space_prefix: bool = Field(True, validation_alias=_KEYS.ADD_PREFIX)
    # Only recent files have these two, and the `gguf` package has no constants for them yet.
    nfc: bool = Field(False, validation_alias="tokenizer.ggml.normalizer.nfc")
    prepend_scheme: Literal["first", "always", "never"] = Field(
        "first", validation_alias="tokenizer.ggml.metaspace.prepend_scheme"
    )
    template: str = Field("", validation_alias=_KEYS.CHAT_TEMPLATE)
    tool_template: str = Field("", validation_alias=_KEYS.CHAT_TEMPLATE_N.format(name="tool_use"))

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        count = len(self.tokens)
        if len(self.types) != count or len(self.scores or self.types) != count:
            raise ValueError("the tokens, their types and their scores differ in number")
        if self.eos >= count:
            raise ValueError("the end token is not in the vocabulary")
        return self

    def named_ids(self) -> dict[str, int]:
        """Some files have an id past the vocabulary for a token that the model lacks."""
        ids = self.model_dump(include={"bos", "eos", "eot", "eom", "unk", "pad"}, exclude_none=True)
        return {name: id_ for name, id_ in ids.items() if id_ < len(self.tokens)}


def parse_metadata(metadata: dict[str, Any]) -> tuple[TokenizerMetadata, SamplingDefaults]:
    if (model := metadata.get(_KEYS.MODEL, "none")) not in MODELS:
        raise unknown("tokenizer", model)
    try:
        return TokenizerMetadata.model_validate(metadata), SamplingDefaults.model_validate(metadata)
    except ValidationError as error:
        first = error.errors()[0]
        detail = first["msg"].removeprefix("Value error, ")
        raise unusable(f"{first['loc'][0]}: {detail}" if first["loc"] else detail) from error


def unknown(kind: str, name: object) -> StartError:
    return StartError(
        f"Reins does not know this GGUF's {kind}, {name!r:.60}. "
        "Serve the safetensors checkpoint, or a newer conversion."
    )


def unusable(detail: str) -> StartError:
    return StartError(
        f"This GGUF's tokenizer is unusable ({one_line(detail)}). Choose another file."
    )
