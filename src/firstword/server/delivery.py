"""Sends a reply, whole or as a stream, and stops its work when the client leaves."""

import asyncio
from collections.abc import Callable
from typing import Literal

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from firstword.server.api import Api
from firstword.server.failures import classify
from firstword.server.json_text import Json, to_json
from firstword.server.reply import Reply
from firstword.service.submission import Submission

KEEP_ALIVE_S = 5.0
Ending = Literal["completed", "failed", "client left"]


class Delivery(Response):
    """The response to a request that generates. It calls `on_end` once, however it ends.

    Each request's pieces wait in a queue of their own, so a slow reader delays only itself.
    """

    def __init__(
        self,
        pieces: Submission,
        reply: Reply,
        *,
        api: Api,
        streamed: bool,
        on_end: Callable[[Ending], None],
    ) -> None:
        super().__init__()
        self._pieces, self._reply, self._api = pieces, reply, api
        self._streamed, self._on_end = streamed, on_end
        self._ending: Ending = "client left"  # unless the sending task gets to its end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        try:
            async with asyncio.TaskGroup() as tasks:
                sending = (
                    self._stream(send) if self._streamed else self._whole(scope, receive, send)
                )
                work, watcher = (
                    tasks.create_task(sending),
                    tasks.create_task(cancel_on_disconnect()),
                )
                work.add_done_callback(lambda _: watcher.cancel())
        finally:
            self._pieces.close()
            self._on_end(self._ending)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            pieces = [piece async for piece in self._pieces]
            # Serializing a long prompt's log-probabilities would stall the event loop.
            body = await asyncio.to_thread(lambda: to_json(self._reply.whole(pieces)))
            response = Response(body, media_type="application/json")
            self._ending = "completed"
        except Exception as error:
            response, self._ending = self._api.error_response(error), "failed"
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        reply, framing = self._reply, self._reply.framing
        quiet = True  # no chunk was sent in this keep-alive period

        def framed(chunks: list[Json]) -> str:
            return "".join(map(framing.frame, chunks))

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                await asyncio.sleep(KEEP_ALIVE_S)
                if quiet and framing.keep_alive:
                    await write(framing.keep_alive)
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
                await write(framed(chunks))
            async for piece in self._pieces:
                if chunks := reply.chunks(piece):
                    quiet = False
                    await write(framed(chunks))
            last, self._ending = reply.last_chunks(), "completed"
        except Exception as error:
            last = reply.failure_chunks(self._api.error_body(classify(error)))
            self._ending = "failed"
        finally:
            keeping_alive.cancel()
        await write(framed(last) + framing.end, more=False)
