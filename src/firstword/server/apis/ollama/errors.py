"""Errors in Ollama's shape. The model's name appears in /openapi.json."""

from pydantic import BaseModel

from firstword.request import CONSTRAINTS
from firstword.server.failures import HttpFailure
from firstword.server.json_text import Json

# An error may name a field of SamplingParams, which the client knows by another name.
_CLIENT_NAMES = {"reasoning_effort": "think", **dict.fromkeys(CONSTRAINTS, "format")}


class OllamaFailure(BaseModel):
    error: str


def error_body(failure: HttpFailure) -> Json:
    name = _CLIENT_NAMES.get(failure.param or "")
    return {"error": f"{name}: {failure.message}" if name else failure.message}
