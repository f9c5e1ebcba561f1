"""The seam between the server's plumbing and each API that it speaks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Scope

from firstword.server.failures import HttpFailure
from firstword.server.json_text import Json, to_json


@dataclass(frozen=True)
class Credential:
    """How the clients of an API send the API key."""

    read: Callable[[Headers], list[str]]  # returns the keys that were sent; one must be right
    usage: str  # the header to send, as the message of a 401 shows it
    challenge: str  # the WWW-Authenticate header of a 401


def usual_keys(headers: Headers) -> list[str]:
    """Reads a bearer token and Anthropic's x-api-key. Clients of both APIs list the models."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    tokens = [token.strip()] if scheme.lower() == "bearer" else []
    return tokens + headers.getlist("x-api-key")[:1]


BEARER = Credential(usual_keys, usage="Authorization: Bearer KEY", challenge="Bearer")


@dataclass(frozen=True)
class Api:
    """One HTTP API, such as OpenAI's.

    Its credential and its error shape apply to every path of its routers. The framing of a stream
    is declared by each `Reply` class, because it can differ between the routes of one API.
    """

    routers: Sequence[APIRouter]
    credential: Credential
    error_model: type[BaseModel]  # describes `error_body` in /openapi.json
    error_body: Callable[[HttpFailure], Json]

    def owns(self, scope: Scope) -> bool:
        """Returns whether the request's path is one of this API's, whatever its method."""
        routes = (route for router in self.routers for route in router.routes)
        return any(route.matches(scope)[0] != Match.NONE for route in routes)

    def error_response(self, failure: HttpFailure) -> Response:
        body = to_json(self.error_body(failure))
        return Response(body, failure.status, failure.headers, media_type="application/json")
