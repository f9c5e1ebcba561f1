"""Decides the HTTP status and the message of an exception. Each API gives them its own shape."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from firstword.errors import EngineError, QueueFullError, RequestError, UnavailableError
from firstword.service.budget import TooLargeError
from firstword.service.choosing import UnknownModelError

log = logging.getLogger("firstword")

_STATUSES = {TooLargeError: 413, QueueFullError: 429, UnavailableError: 503}
_CODES_THAT_QUOTE_NOTHING = ("context_length_exceeded", "unsupported_parameter")
_OUT_OF_RANGE = re.compile(r"\w+ must be a (whole )?number (from \S+ to|of at least) [^\s,]+")
_FIELD = re.compile(r"[a-z_]{1,40}")


class MalformedBodyError(RequestError):
    """A body is not JSON, or one of its fields is missing or has the wrong type."""


@dataclass(frozen=True)
class HttpFailure:
    """What a client is told about a request that failed."""

    status: int
    message: str
    param: str | None  # the field of the request that is at fault
    code: str | None
    headers: Mapping[str, str]
    reason: str  # for the log, so it quotes nothing of the request


def classify(error: Exception) -> HttpFailure:
    """Describes an exception for the client. An unexpected one is logged, and not disclosed."""
    message, param, code = str(error), None, None
    if isinstance(error, RequestError):
        status = 404 if isinstance(error, UnknownModelError) else 400
        param, code = error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EngineError):
        status = _STATUSES.get(type(error), 500)
    else:
        log.error("A request failed", exc_info=error)
        status, message = 500, "An internal error ended this request. The server's log has more."
    headers = dict(getattr(error, "headers", None) or {})
    if status in (429, 503):
        headers["Retry-After"] = "1"
    reason = _reason(error) if isinstance(error, RequestError) else message
    return HttpFailure(status, message, param=param, code=code, headers=headers, reason=reason)


def _reason(error: RequestError) -> str:
    """Words an error for the log. Its own message may quote a prompt or a schema."""
    if isinstance(error, UnknownModelError):
        return "There is no model of that name."
    quotes_nothing = error.param == "model" or error.code in _CODES_THAT_QUOTE_NOTHING
    if quotes_nothing or isinstance(error, MalformedBodyError):
        return str(error)
    if expected := _OUT_OF_RANGE.match(str(error)):
        return f"{expected[0]}."
    field = _FIELD.match(error.param or "")
    return f"{field[0] if field else 'The request'} was refused. The reply says why."
