"""Errors in llama.cpp's shape. The names of the two models appear in /openapi.json."""

from pydantic import BaseModel

from firstword.server.failures import HttpFailure
from firstword.server.json_text import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    500: "server_error",
    503: "unavailable_error",
}


class InfillProblem(BaseModel):
    code: int
    message: str
    type: str


class InfillFailure(BaseModel):
    error: InfillProblem


def error_body(failure: HttpFailure) -> Json:
    kind = _TYPES.get(failure.status, "invalid_request_error")
    if failure.code == "context_length_exceeded":
        kind = "exceed_context_size_error"
    problem = InfillProblem(code=failure.status, message=failure.message, type=kind)
    return InfillFailure(error=problem).model_dump()
