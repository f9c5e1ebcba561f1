"""The middleware that checks a request's key and origin, answers its errors, counts and logs it."""

import hmac
import re
import time
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstword.server.api import Api, Credential
from firstword.server.failures import classify
from firstword.server.monitor import web
from firstword.server.request_log import LogLine, request_id
from firstword.server.state import VISIT, State, Visit, visit_of
from firstword.service.budget import Account

_API = "firstword.api"  # a key in a request's ASGI scope
_PATHS_WITHOUT_KEY = ("/live", "/health", *web.FILES)
_UNLOGGED_PATHS = (*_PATHS_WITHOUT_KEY, "/metrics", web.STATUS_PATH)
_LOOPBACK_HOST = re.compile(r"(localhost|[\w.-]+\.localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
_VERSIONS = re.compile(r"\A(/+v1)*/*(?=/)")  # also the slash at the end of a base URL
_CLIENT_LEFT = 499  # nginx's status for a request that was never answered


def api_of(request: Request) -> Api:
    """Returns the API whose credential and error shape apply to the request."""
    api: Api = request.scope[_API]
    return api


def error_response(request: Request, error: Exception) -> Response:
    failure = classify(error)
    visit_of(request).line.error = failure.reason
    return api_of(request).error_response(failure)


class Gate:
    """Wraps the application. A path that no API owns is treated as the first API's."""

    def __init__(self, app: ASGIApp, state: State, apis: Sequence[Api]) -> None:
        self._app, self._state, self._apis = app, state, apis

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        api, scope["path"] = self._route(scope)
        scope[_API] = api
        state, given_id = self._state, Headers(scope=scope).get("x-request-id")
        line = LogLine(request_id(given_id), scope["method"], scope["path"], _CLIENT_LEFT)
        visit = scope[VISIT] = Visit(Account(state.budget), line)

        async def send_and_note_status(message: Message) -> None:
            if "status" in message:
                line.status = message["status"]
                own_id = b"x-request-id", line.request_id.encode()
                message["headers"] = [*message.get("headers", ()), own_id]
            await send(message)

        state.open_requests += 1
        try:
            self._check_key(scope, api.credential)
            self._check_origin(scope)
            await self._app(scope, receive, send_and_note_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            if line.status != _CLIENT_LEFT:  # a response has begun, so no other can be sent
                raise
            await error_response(Request(scope), error)(scope, receive, send_and_note_status)
        finally:
            self._end(visit)

    def _end(self, visit: Visit) -> None:
        state, line = self._state, visit.line
        if line.status == 429:
            state.live.count_refusal(visit.served.service if visit.served else None)
        visit.served = None
        visit.account.close()
        if visit.lease:
            state.registry.release(visit.lease)
        state.open_requests -= 1
        if line.path not in _UNLOGGED_PATHS or line.status == 401:
            state.metrics.responses.labels(line.status).inc()
            line.seconds = round(time.perf_counter() - visit.began, 4)
            line.write()

    def _route(self, scope: Scope) -> tuple[Api, str]:
        """Returns the request's API and path.

        Some clients add /v1 to their base URL and others do not, so it may be missing or doubled.
        """
        bare = _VERSIONS.sub("", scope["path"])
        for path in (f"/v1{bare}", bare):
            for api in self._apis:
                if api.owns({**scope, "path": path}):
                    return api, path
        return self._apis[0], scope["path"]

    def _check_key(self, scope: Scope, credential: Credential) -> None:
        key = self._state.options.api_key
        if key is None or scope["path"] in _PATHS_WITHOUT_KEY:
            return
        given = credential.read(Headers(scope=scope))
        # Starlette decodes headers as Latin-1, so encoding them so gives back the bytes sent.
        if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in given):
            raise HTTPException(
                401,
                f"The API key is missing or wrong. Send it as `{credential.usage}`.",
                {"WWW-Authenticate": credential.challenge},
            )

    def _check_origin(self, scope: Scope) -> None:
        """Any web page can make a browser POST to loopback, where no key would stop it."""
        options, headers = self._state.options, Headers(scope=scope)
        is_exposed = self._state.is_loopback and options.api_key is None
        if not is_exposed or scope["method"] != "POST" or "origin" not in headers:
            return
        origin, host = headers["origin"], headers.get("host", "")
        # A matching host proves nothing by itself, since a page can point its own name at us.
        is_own_page = origin.partition("://")[2] == host and _LOOPBACK_HOST.fullmatch(host)
        if not is_own_page and {origin, "*"}.isdisjoint(options.cors_origins):
            raise HTTPException(
                403, "Pages of this origin may not use the server. --cors-origin allows them."
            )
