"""Every request passes here: the API key, errors, counting and the log line."""

import hmac
import logging
import time
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstword.server import page
from firstword.server.failures import error_response
from firstword.server.state import State

log = logging.getLogger("firstword")

NOTE = "firstword.note"  # in the scope: what a route adds to the log line
_OPEN = ("/live", "/health", *page.FILES)
_UNLOGGED = (*_OPEN, "/metrics", page.STATUS_PATH)
_CLIENT_LEFT = 499


class Gate:
    def __init__(self, app: ASGIApp, state: State) -> None:
        self._app, self._state = app, state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.perf_counter(), _CLIENT_LEFT

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self._state.open_requests += 1
        try:
            self._check_key(scope)
            await self._app(scope, receive, watched)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status != _CLIENT_LEFT:  # too late for another response
                raise
            await error_response(error)(scope, receive, watched)
        finally:
            self._state.open_requests -= 1
            self._state.live.refusals += status == 429
            if scope["path"] not in _UNLOGGED or status == 401:
                self._state.metrics.responses.labels(status).inc()
                elapsed_s, path = time.perf_counter() - began, quote(scope["path"])[:100]
                note = scope.get(NOTE, "")
                log.info("%s %s %d %.2f s%s", scope["method"], path, status, elapsed_s, note)

    def _check_key(self, scope: Scope) -> None:
        key = self._state.options.api_key
        if key is None or scope["path"] in _OPEN:
            return
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        if scheme.lower() != "bearer" or not right:
            raise HTTPException(
                401,
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                {"WWW-Authenticate": "Bearer"},
            )
