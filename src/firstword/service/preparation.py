"""Checks what a caller asks for, and turns it into tokens and a task."""

import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstword.config import EngineOptions
from firstword.engine.job import Task
from firstword.engine.tasks import Generate, Score
from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.sampling.sampler import Sampler
from firstword.service.defaults import Defaults
from firstword.text.parser import AnswerFormat
from firstword.text.prompts import Chat, PromptBuilder, as_chat, as_list

if TYPE_CHECKING:
    from firstword.structured.guidance import Guidance

_COMPLETION_TOKENS = 16  # the default length of an answer to a plain prompt, as with OpenAI
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, kw_only=True)
class Request:
    """A checked prompt and its task, with every default filled in."""

    tokens: list[int]
    salt: bytes | None  # only prompts with equal salts share KV; None shares nothing
    task: Task  # each of the `n` answers runs a copy
    params: SamplingParams
    answer_format: AnswerFormat
    eos_ids: frozenset[int]

    @property
    def weight(self) -> int:
        """The memory that its answers will hold of the prompt, in units of one token id."""
        top = self.params.prompt_logprobs
        return len(self.tokens) * self.params.n * (1 if top is None else 8 * (1 + top))


def one_chat(messages: object, params: SamplingParams | None) -> Chat:
    if isinstance(params, SamplingParams) and params.n > 1:
        raise RequestError("chat gives one answer. For more, pass the messages to generate.", "n")
    return Chat(messages)


class Preparer:
    """It is safe on any thread."""

    def __init__(
        self, prompts: PromptBuilder, defaults: Defaults, options: EngineOptions, max_context: int
    ) -> None:
        self._prompts, self._defaults = prompts, defaults
        self._options, self._max_context = options, max_context
        self._guidance: Guidance | None = None
        self._making_guidance = threading.Lock()

    def guidance(self) -> "Guidance":
        """It is made at its first use, since that reads the whole vocabulary."""
        from firstword.structured.guidance import Guidance

        with self._making_guidance:
            self._guidance = self._guidance or Guidance(
                self._prompts.tokenizer, self._prompts.vocab_size, self._defaults.eos_ids
            )
            return self._guidance

    def prepare(self, prompts: object, params: Params) -> list[Request]:
        listed = as_list(prompts)
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(listed)
        )
        if len(each) != len(listed) or not all(isinstance(p, SamplingParams) for p in each):
            raise RequestError("Give one SamplingParams, or one for each prompt.", "params")
        return [self._prepare(*pair) for pair in zip(listed, each, strict=True)]

    def _prepare(self, prompt: object, params: SamplingParams) -> Request:
        self._prompts.checked_ids(list(params.logit_bias), "logit_bias")
        params = self._defaults.fill(params, self._options.reasoning_effort)
        tokens, answer_format = self._prompts.encode(prompt, params)
        context, wanted, is_chat = self._max_context, params.max_tokens, as_chat(prompt)
        if wanted is None:
            unlimited = is_chat or answer_format.constrained
            wanted = context if unlimited else max(_COMPLETION_TOKENS, params.min_tokens)
        if len(tokens) + min(wanted, 1) > context:
            raise self._prompts.too_long(str(len(tokens)), "messages" if is_chat else "prompt")
        guided = answer_format.constrained or answer_format.tools
        guide = self.guidance().guide(params, answer_format) if guided else None
        eos_ids = frozenset() if params.ignore_eos else self._defaults.eos_ids
        task: Task = Score()
        if wanted:
            task = Generate(
                sampler=Sampler(params, tokens, eos_ids, guide),
                max_length=min(len(tokens) + wanted, context),
                eos_ids=eos_ids,
                wants_logprobs=params.logprobs is not None,
            )
        return Request(
            tokens=tokens,
            salt=self._salt(params),
            task=task,
            params=params,
            answer_format=answer_format,
            eos_ids=eos_ids,
        )

    def _salt(self, params: SamplingParams) -> bytes | None:
        if self._options.prefix_cache:
            return (params.cache_salt or "").encode()
        # A request's choices still share their prompt, under a salt that nobody else has.
        # So do the replica that prefills it and the one that decodes it.
        return secrets.token_bytes(16) if params.n > 1 or self._options.prefill_replicas else None
