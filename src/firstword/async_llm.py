"""The library interface for asyncio programs."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from functools import partial
from typing import Self

from firstword.arrays import Floats
from firstword.request import Piece, RerankResult, Result, SamplingParams
from firstword.service.budget import Account
from firstword.service.opening import generating, open_for_a_program
from firstword.service.preparation import Params, one_chat
from firstword.service.ranking import best_first, check_top_n
from firstword.text.messages import Message
from firstword.text.prompts import Prompt, listed


class AsyncLLM:
    """`LLM` for asyncio programs. Cancelling a call stops its work.

    The constructor blocks while the model loads.
    """

    def __init__(self, model: str | os.PathLike[str], **options: object) -> None:
        self._service = open_for_a_program(os.fspath(model), options)

    @property
    def fingerprint(self) -> str:
        return self._service.fingerprint()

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
        with await generating(self._service).submit_async(prompt, params, streamed=True) as pieces:
            async for piece in pieces:
                yield piece

    async def embed(
        self,
        texts: str | Iterable[str] | Iterable[Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Floats:
        account = Account()
        start = partial(
            self._service.embed,
            listed(texts),
            prompt_name=prompt_name,
            dimensions=dimensions,
            truncate=truncate,
            account=account,
        )
        vectors, _ = await self._service.encode_async(start, account)
        return vectors

    async def rerank(
        self, query: str, documents: Iterable[str], top_n: int | None = None
    ) -> list[RerankResult]:
        check_top_n(top_n)
        account = Account()
        start = partial(self._service.rerank, query, listed(documents), account=account)
        scores, _ = await self._service.encode_async(start, account)
        return best_first(scores, top_n)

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
        submission = await generating(self._service).submit_async(prompts, params)
        return await submission.results_async()
