"""Sends a reply, whole or as a stream, and stops its work when the client leaves."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from firstword.server.failures import describe, error_response
from firstword.server.replies import Json, Reply, to_json
from firstword.service.asynchronous import Pieces

KEEP_ALIVE_S = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Delivery(Response):
    """Pieces wait in their own queue, so a slow reader holds up only itself.

    `on_end` gets a word on how it ended, or "" if well.
    """

    def __init__(
        self, pieces: Pieces, reply: Reply, streamed: bool, on_end: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._pieces, self._reply, self._streamed, self._on_end = pieces, reply, streamed, on_end
        self._ending = "client left"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        try:
            async with aclosing(self._pieces), asyncio.TaskGroup() as tasks:
                sending = (
                    self._stream(send) if self._streamed else self._whole(scope, receive, send)
                )
                work, watcher = tasks.create_task(sending), tasks.create_task(watch())
                work.add_done_callback(lambda _: watcher.cancel())
        finally:
            self._on_end(self._ending)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            pieces = [piece async for piece in self._pieces]
            # A long prompt's log-probabilities take a while to spell out.
            body = await asyncio.to_thread(lambda: to_json(self._reply.whole(pieces)))
            response = Response(body, media_type="application/json")
            self._ending = ""
        except Exception as error:
            response, self._ending = error_response(error), "failed"
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        quiet, reply = True, self._reply

        def events(chunks: list[Json]) -> str:
            return "".join(map(reply.frame, chunks))

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                await asyncio.sleep(KEEP_ALIVE_S)
                if quiet:
                    await write(": keep-alive\n\n")
                quiet = True

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        pulse = asyncio.create_task(keep_alive())
        try:
            if chunks := reply.first_chunks():
                await write(events(chunks))
            async for piece in self._pieces:
                if chunks := reply.chunks(piece):
                    quiet = False
                    await write(events(chunks))
            last, self._ending = reply.last_chunks(), ""
        except Exception as error:
            last, self._ending = reply.failure_chunks(describe(error)[1]), "failed"
        finally:
            pulse.cancel()
        await write(events(last) + reply.stream_end, more=False)
