"""Decides the HTTP status and the message of an exception. Each API gives them its own shape."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from firstword.errors import EngineError, QueueFullError, RequestError, UnavailableError
from firstword.service.budget import TooLargeError

log = logging.getLogger("firstword")

_STATUSES = {TooLargeError: 413, QueueFullError: 429, UnavailableError: 503}


@dataclass(frozen=True)
class HttpFailure:
    """What a client is told about a request that failed."""

    status: int
    message: str
    param: str | None  # the field of the request that is at fault
    code: str | None
    headers: Mapping[str, str]


def classify(error: Exception) -> HttpFailure:
    """Describes an exception for the client. An unexpected one is logged, and not disclosed."""
    message, param, code = str(error), None, None
    if isinstance(error, RequestError):
        status, param, code = 400, error.param, error.code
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
    return HttpFailure(status=status, message=message, param=param, code=code, headers=headers)
