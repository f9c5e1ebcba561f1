"""Errors in Anthropic's shape. The names of the two models appear in /openapi.json."""

import re
from typing import Literal

from pydantic import BaseModel

from firstword.request import CONSTRAINTS
from firstword.server.failures import HttpFailure
from firstword.server.json_text import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# An error may name a field of SamplingParams, which the client knows by another name.
_CLIENT_NAMES = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "reasoning_budget": "thinking.budget_tokens",
    **dict.fromkeys(CONSTRAINTS, "output_config.format"),
}
_SIZES = re.compile(r"has (?:more than )?(?P<size>\d+) tokens.* length is (?P<limit>\d+)")


class MessagesProblem(BaseModel):
    type: str
    message: str
    details: dict[str, str] | None = None


class MessagesFailure(BaseModel):
    type: Literal["error"] = "error"
    error: MessagesProblem


def error_body(failure: HttpFailure) -> Json:
    message = failure.message
    if failure.code == "context_length_exceeded":
        message = _too_long(message)
    elif failure.param in _CLIENT_NAMES:
        message = f"{_CLIENT_NAMES[failure.param]}: {message}"
    kind = _TYPES.get(failure.status, "invalid_request_error")
    details = {"error_code": failure.code} if failure.code else None
    problem = MessagesProblem(type=kind, message=message, details=details)
    return MessagesFailure(error=problem).model_dump(exclude_none=True)


def _too_long(message: str) -> str:
    """Rewords the error as Anthropic does, since agents shorten their history when they read it."""
    if not (sizes := _SIZES.search(message)):
        return f"prompt is too long: {message}"
    size, limit = int(sizes["size"]), int(sizes["limit"])
    # The answer needs one token too, so a prompt that just fills the context is too long.
    return f"prompt is too long: {size} tokens > {limit - 1} maximum"
