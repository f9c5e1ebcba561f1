"""Errors as the clients of Cohere and of Jina read them. The model appears in /openapi.json."""

from pydantic import BaseModel

from firstword.server.failures import HttpFailure
from firstword.server.json_text import Json


class RerankFailure(BaseModel):
    message: str
    detail: str  # the same text, under Jina's name


def error_body(failure: HttpFailure) -> Json:
    return RerankFailure(message=failure.message, detail=failure.message).model_dump()
