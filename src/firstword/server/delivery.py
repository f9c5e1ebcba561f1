"""Sends a reply, whole or as a stream, and stops its work when the client leaves."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from firstword.request import Piece
from firstword.server.api import Api
from firstword.server.failures import classify
from firstword.server.json_text import Json, to_json_parts
from firstword.server.reply import Reply
from firstword.service.submission import Submission

KEEP_ALIVE_S = 5.0
_PART_CHARS = 1 << 20  # a longer reply is sent in parts, and is never in memory whole
_LONG_PROMPT_TOKENS = 2048
T = TypeVar("T")
_CLIENT_LEFT = "The client left."


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Awaits the work for a request whose body has been read, and cancels it if the client goes."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise


class Delivery(Response):
    """The response to a request that generates. It calls `on_end` once, however it ends.

    `on_end` is given None if the reply was completed, and otherwise the reason for the log.
    Each request's pieces wait in a queue of their own, so a slow reader delays only itself.
    """

    def __init__(
        self,
        pieces: Submission,
        reply: Reply,
        *,
        api: Api,
        streamed: bool,
        on_end: Callable[[str | None], None],
    ) -> None:
        super().__init__()
        self._pieces, self._reply, self._api = pieces, reply, api
        self._streamed, self._on_end = streamed, on_end
        self._problem: str | None = _CLIENT_LEFT  # unless the sending task gets to its end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = self._stream(send) if self._streamed else self._whole(scope, receive, send)
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, sending)
        finally:
            self._pieces.close()
            self._on_end(self._problem)

    async def _wanted_pieces(self) -> AsyncIterator[Piece]:
        async for piece in self._pieces:
            is_last = self._reply.ends_with(piece)
            yield piece
            if is_last:
                return

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            pieces = [piece async for piece in self._wanted_pieces()]
            # Serializing many log-probabilities would stall the event loop.
            body = await asyncio.to_thread(self._reply.whole, pieces)
            parts = to_json_parts(body, _PART_CHARS)
            part = await asyncio.to_thread(next, parts, "")
        except Exception as error:
            failure = classify(error)
            self._problem = failure.reason
            return await self._api.error_response(failure)(scope, receive, send)
        headers = [(b"content-type", b"application/json")]
        if is_whole := len(part) < _PART_CHARS:
            headers.append((b"content-length", b"%d" % len(part)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while part:
            await _write(send, part)
            part = "" if is_whole else await asyncio.to_thread(next, parts, "")
        self._problem = None
        await _write(send, "", more=False)

    async def _stream(self, send: Send) -> None:
        reply, framing = self._reply, self._reply.framing
        quiet = True  # no chunk was sent in this keep-alive period

        def framed(chunks: list[Json]) -> str:
            return "".join(map(framing.frame, chunks))

        def text_of(piece: Piece) -> str:
            return framed(reply.chunks(piece))

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                await asyncio.sleep(KEEP_ALIVE_S)
                if quiet and framing.keep_alive:
                    await _write(send, framing.keep_alive)
                quiet = True

        headers = [
            (b"content-type", f"{framing.media_type}; charset=utf-8".encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold chunks back
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            if chunks := reply.first_chunks():
                await _write(send, framed(chunks))
            async for piece in self._wanted_pieces():
                is_slow = _is_large(piece)
                if text := await asyncio.to_thread(text_of, piece) if is_slow else text_of(piece):
                    quiet = False
                    await _write(send, text)
            last, self._problem = reply.last_chunks(), None
        except Exception as error:
            failure = classify(error)
            last = reply.failure_chunks(self._api.error_body(failure))
            self._problem = failure.reason
        finally:
            keeping_alive.cancel()
        await _write(send, framed(last) + framing.end, more=False)


def _is_large(piece: Piece) -> bool:
    """Returns whether shaping the piece may take long enough to stall the event loop."""
    ends_logprobs = piece.result and piece.result.logprobs  # some APIs repeat them at the end
    has_long_prompt = len(piece.prompt_token_ids or ()) > _LONG_PROMPT_TOKENS
    return bool(piece.prompt_logprobs or ends_logprobs or has_long_prompt)


async def _write(send: Send, text: str, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
