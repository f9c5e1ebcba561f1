"""The library interface for asyncio programs."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from typing import Self

from firstword.request import Piece, Result, SamplingParams
from firstword.service.preparation import Params, one_chat
from firstword.service.service import Service
from firstword.text.messages import Message
from firstword.text.prompts import Prompt


class AsyncLLM:
    """`LLM` for asyncio programs. Cancelling a call stops its work.

    The constructor blocks while the model loads.
    """

    def __init__(self, model: str | os.PathLike[str], **options: object) -> None:
        self._service = Service(os.fspath(model), options)

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[Result]:
        return await self._results(prompts, params)

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None
    ) -> Result:
        return (await self._results(one_chat(messages, params), params))[0]

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Piece, None]:
        with await self._service.submit_async(prompt, params, streamed=True) as pieces:
            async for piece in pieces:
                yield piece

    def close(self) -> None:
        self._service.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _results(self, prompts: object, params: Params) -> list[Result]:
        submission = await self._service.submit_async(prompts, params)
        return await submission.results_async()
