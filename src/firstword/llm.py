"""The library interface."""

import os
from collections.abc import Generator, Iterable, Sequence
from typing import Self

from firstword.arrays import Floats
from firstword.request import Piece, RerankResult, Result, SamplingParams
from firstword.service.opening import generating, open_for_a_program
from firstword.service.preparation import Params, Request, one_chat
from firstword.service.ranking import best_first, check_top_n
from firstword.service.service import Service
from firstword.text.messages import Message
from firstword.text.prompts import Prompt, listed


class LLM:
    """A model, ready to answer. Calls from several threads are batched together.

    `model` is a hub id or a folder. `options` are the engine options, such as weights="full".
    A prompt is text, a list of token ids, or a list of chat messages.
    """

    def __init__(self, model: str | os.PathLike[str], **options: object) -> None:
        self._service = open_for_a_program(os.fspath(model), options)

    @property
    def fingerprint(self) -> str:
        """Names the weights and settings. Only vectors with equal ones may be compared."""
        return self._service.fingerprint()

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Result]:
        """Gives `n` results for each prompt, in order. `params` is one for all, or one for each."""
        return self._generator.submit(self._generator.prepare(prompts, params)).results()

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Result:
        requests = self._generator.prepare(one_chat(messages, params), params)
        return self._generator.submit(requests).results()[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[Piece, None, None]:
        """Yields text as it is made. Closing or dropping the generator stops the work."""
        return self._stream(self._generator.prepare(prompt, params))

    def embed(
        self,
        texts: str | Iterable[str] | Iterable[Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Floats:
        """Gives a float32 array with a row for each text.

        `prompt_name` chooses one of the model's prompts, such as "query". `dimensions` keeps only
        the first numbers of each vector. A text that is too long is refused, unless `truncate`.
        """
        return self._service.embed(
            listed(texts), prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
        ).result()

    def rerank(
        self, query: str, documents: Iterable[str], top_n: int | None = None
    ) -> list[RerankResult]:
        """Scores each document, and gives the best first. One that is too long is truncated."""
        check_top_n(top_n)
        return best_first(self._service.rerank(query, listed(documents)).result(), top_n)

    def close(self) -> None:
        """Fails unfinished requests and frees the model's memory and threads."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream_with_progress(
        self, prompt: Prompt, params: SamplingParams
    ) -> Generator[Piece, None, None]:
        return self._stream(self._generator.prepare(prompt, params), with_progress=True)

    def _stream(
        self, requests: list[Request], with_progress: bool = False
    ) -> Generator[Piece, None, None]:
        with self._generator.submit(
            requests, streamed=True, with_progress=with_progress
        ) as submission:
            yield from submission

    @property
    def _generator(self) -> Service:
        return generating(self._service)

    @property
    def _has_chat_template(self) -> bool:
        return self._generator.prompts.template is not None
