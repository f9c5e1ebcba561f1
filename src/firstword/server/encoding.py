"""Runs the embedding or reranking that a route asks for, and sends its reply."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Annotated

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, StrictInt

from firstword.arrays import Floats
from firstword.errors import RequestError
from firstword.server.bodies import Body
from firstword.server.delivery import while_connected
from firstword.server.json_text import Json, to_json_parts
from firstword.server.models import model_of
from firstword.server.state import state_of, visit_of
from firstword.service.base import BaseService, Encoding
from firstword.service.offers import Task

MAX_TEXTS = 2048
_PART_CHARS = 1 << 18  # a longer reply is sent in parts, and is never in memory whole
_FEW_NUMBERS = 4096  # writing more as JSON would stall the event loop


class EncodingBody(Body):
    model: str | None = None
    # This is vLLM's field. It asks for truncation to so many tokens, or with -1 to the limit.
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = None

    @property
    def max_tokens(self) -> int | None:
        return max(self.truncate_prompt_tokens or 0, 0) or None


async def encode(
    request: Request,
    task: Task,
    start: Callable[[BaseService], Encoding],
    reply: Callable[[Floats, int], Json],
) -> Response:
    """Runs the work that `start` submits, and returns the response.

    `reply` builds the body from the vectors or scores and the number of tokens. The name and the
    fingerprint of the model that ran are added to it.
    """
    served, visit = await model_of(request, task), visit_of(request)
    if served.adapter:
        raise RequestError(f"{served.name} is an adapter, which only generates text.", "model")
    service, max_queue = served.service, state_of(request).options.max_queue
    work = service.encode_async(partial(start, service), visit.account, max_queue)
    rows, tokens = await while_connected(request.receive, work)
    visit.line.texts, visit.line.prompt_tokens = len(rows), tokens
    names = {"model": served.name, "system_fingerprint": served.fingerprint}
    parts = to_json_parts(reply(rows, tokens) | names, _PART_CHARS)
    first = next(parts) if rows.size <= _FEW_NUMBERS else await asyncio.to_thread(next, parts, "")
    if len(first) < _PART_CHARS:
        return Response(first, media_type="application/json")
    return StreamingResponse(chain([first], parts), media_type="application/json")
