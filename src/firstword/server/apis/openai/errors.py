"""Errors in OpenAI's shape. The names of the two models appear in /openapi.json."""

from pydantic import BaseModel

from firstword.server.failures import HttpFailure
from firstword.server.json_text import Json


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(BaseModel):
    error: Problem


def error_body(failure: HttpFailure) -> Json:
    code = failure.code
    if failure.status == 401:
        kind, code = "authentication_error", "invalid_api_key"
    elif failure.status == 429:
        kind = "rate_limit_error"
    elif failure.status < 500:
        kind = "invalid_request_error"
    else:
        kind = "server_error"
    problem = Problem(message=failure.message, type=kind, param=failure.param, code=code)
    return Failure(error=problem).model_dump()
