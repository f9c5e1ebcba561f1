"""The library interface."""

import os
from collections.abc import Generator, Sequence
from typing import Self

from firstword.request import Piece, Result, SamplingParams
from firstword.service.preparation import Params, Request, one_chat
from firstword.service.service import Service
from firstword.text.messages import Message
from firstword.text.prompts import Prompt


class LLM:
    """A model, ready to answer. Calls from several threads are batched together.

    `model` is a hub id or a folder. `options` are the engine options, such as weights="full".
    A prompt is text, a list of token ids, or a list of chat messages.
    """

    def __init__(self, model: str | os.PathLike[str], **options: object) -> None:
        self._service = Service(os.fspath(model), options)

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Result]:
        """Gives `n` results for each prompt, in order. `params` is one for all, or one for each."""
        return self._service.submit(self._service.prepare(prompts, params)).results()

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Result:
        requests = self._service.prepare(one_chat(messages, params), params)
        return self._service.submit(requests).results()[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[Piece, None, None]:
        """Yields text as it is made. Closing or dropping the generator stops the work."""
        return self._stream(self._service.prepare(prompt, params))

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
        return self._stream(self._service.prepare(prompt, params), with_progress=True)

    def _stream(
        self, requests: list[Request], with_progress: bool = False
    ) -> Generator[Piece, None, None]:
        with self._service.submit(
            requests, streamed=True, with_progress=with_progress
        ) as submission:
            yield from submission

    @property
    def _has_chat_template(self) -> bool:
        return self._service.prompts.template is not None
