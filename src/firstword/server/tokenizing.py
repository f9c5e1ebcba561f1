"""Tokenizes for the routes that generate nothing, away from the event loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from fastapi import Request

from firstword.request import SamplingParams
from firstword.server.delivery import while_connected
from firstword.server.models import model_of
from firstword.server.state import account_of
from firstword.service.opening import generating
from firstword.text.prompts import Chat, has_images

_MOST_COUNTED_TOKENS = 1 << 20
T = TypeVar("T")


async def in_thread(request: Request, work: Callable[[], T], is_visual: bool = False) -> T:
    """Runs `work` on one of the model's preparing threads, unless the client leaves first."""
    running = (await model_of(request)).service.run_async(work, account_of(request), is_visual)
    return await while_connected(request.receive, running)


async def chat_tokens(request: Request, chat: Chat, params: SamplingParams) -> list[int]:
    """Returns the prompt that generating would use.

    It may be longer than the context, since clients count tokens to learn how much to cut.
    """
    service = generating((await model_of(request, "generate")).service)
    limit = max(service.setup.max_context, _MOST_COUNTED_TOKENS)
    prompts = replace(service.prompts, max_context=limit)
    require_room = account_of(request).require_passing_room

    def encode() -> list[int]:
        filled = service.defaults.fill(params, service.options.reasoning_effort)
        return prompts.encode(chat, filled, require_room)[0]

    return await in_thread(request, encode, has_images(chat))
