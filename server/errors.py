"""Errors for clients, in the shape of the API that they called, and errors for the operator."""

import re
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException

from parsers.schemas import SchemaError, SchemaLimitError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_REASONS = {
    403: "forbidden",
    404: "not_found",
    405: "not_found",
    408: "timeout",
    413: "too_large",
    415: "unknown_encoding",
    499: "disconnected",
    503: "unavailable",
}
_QUOTATION = re.compile(" ['\"].*", re.DOTALL)


class StartError(Exception):
    """The server cannot start. The message is one line that says what to do."""


def one_line(error: object, length: int = 300) -> str:
    """For a `StartError`. A model's files may have put terminal escapes in the text."""
    line = " ".join(str(error).split())[:length]
    return "".join(filter(str.isprintable, line))


class ApiError(HTTPException):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        summary: str | None = None,
    ) -> None:
        """The log gets `summary`, or else the message as far as its first quotation. So a message
        that holds any of the request's text in another way must have a summary.
        """
        super().__init__(status, message, headers)
        self.param = param
        self.code = code
        self.summary = summary or _QUOTATION.sub(" …", message)
        self.reason = code or _REASONS.get(status, "invalid_request")

    def for_openai(self) -> dict[str, Any]:
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status_code)
        kind = kind or ("server_error" if self.status_code >= 500 else "invalid_request_error")
        return {
            "error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> dict[str, Any]:
        usual = "api_error" if self.status_code >= 500 else "invalid_request_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status_code, usual), "message": self.detail}
        return {
            "type": "error",
            "error": error | ({"details": {"error_code": self.code}} if self.code else {}),
        }

    def for_path(self, path: str) -> dict[str, Any]:
        return self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()


class TooLongError(ApiError):
    """The prompt does not fit the context."""


def too_long(limit: int, count: str) -> TooLongError:
    """Each of several clients recognises an overflow by a different part of these words."""
    return TooLongError(
        f"This model's maximum context length is {limit} tokens. "
        f"Your prompt is too long: it has {count} tokens and exceeds the context window.",
        "messages",
        code="context_length_exceeded",
    )


def busy(reason: str) -> ApiError:
    message = f"{reason} Try again shortly."
    return ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})


def invalid_schema(message: str, field: str, error: SchemaError) -> ApiError:
    """Only a limit's own words are sure to quote nothing of the schema."""
    cause = error.__cause__ or error
    reason = cause if isinstance(cause, SchemaLimitError) else "it is invalid"
    return ApiError(message, field, summary=f"A schema in `{field}` is refused: {reason}.")


def unsupported(field: str, what: str) -> ApiError:
    return ApiError(f"`{field}`: {what} is not supported by this server.", field)
