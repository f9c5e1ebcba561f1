"""Errors in OpenAI's shape."""

import logging

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response

from firstword.errors import EngineError, QueueFullError, RequestError, UnavailableError
from firstword.server.replies import Json, to_json

log = logging.getLogger("firstword")
_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(BaseModel):
    error: Problem


def describe(error: Exception) -> tuple[int, Json]:
    message, param, code = str(error), None, None
    if isinstance(error, RequestError):
        status, param, code = 400, error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = "invalid_api_key" if status == 401 else None
    elif isinstance(error, EngineError):
        status = {QueueFullError: 429, UnavailableError: 503}.get(type(error), 500)
    else:
        log.error("A request failed", exc_info=error)
        status, message = 500, "An internal error ended this request. The server's log has more."
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, Failure(
        error=Problem(message=message, type=kind, param=param, code=code)
    ).model_dump()


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = dict(getattr(error, "headers", None) or {})
    if status in (429, 503):
        headers["Retry-After"] = "1"
    return Response(to_json(body), status, headers, media_type="application/json")
