"""The request bodies of OpenAI's API, and their translation into SamplingParams.

Unknown fields are ignored, and known fields that cannot be honoured are refused. The name and the
docstring of a class that a route parses are published in /openapi.json.
"""

from abc import abstractmethod
from typing import Any

from pydantic import BaseModel, Field, SkipValidation

from firstword.errors import RequestError
from firstword.request import MAX_TOP_LOGPROBS, SamplingParams, check_number
from firstword.server.bodies import MAX_CHAT_BYTES, Body
from firstword.service.fields import (
    LLAMA_CPP_CONSTRAINTS,
    read_constraint,
    read_llama_cpp,
    refuse,
    refuse_unsupported,
    respell,
)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(Body):
    """The fields that every generating route takes. SamplingParams checks their ranges."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_progress: bool | None = None
    max_completion_tokens: int | None = None

    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    @abstractmethod
    def params(self) -> SamplingParams:
        """Returns the request's settings, or raises RequestError."""

    def constraint(self) -> tuple[dict[str, Any], str | None]:
        """Returns any constraint as SamplingParams fields, and the name that the client used."""
        return read_constraint(dict(self), LLAMA_CPP_CONSTRAINTS)

    def _params(self, **overrides: Any) -> SamplingParams:
        extra = self.model_extra or {}
        refuse_unsupported(dict(self))
        if extra.get("prompt_logprobs") is not None:
            refuse("prompt_logprobs", "Use /v1/completions with echo and logprobs.")
        shared = GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        given = {name: getattr(self, name) for name in shared} | read_llama_cpp(dict(self))
        if self.max_completion_tokens is not None:
            check_number(self.max_completion_tokens, "max_completion_tokens", True, -1, 2**63 - 1)
            given["max_tokens"] = self.max_completion_tokens
        given |= self.constraint()[0] | overrides
        return SamplingParams(**respell(given, is_chat=isinstance(self, ConversationBody)))


class CompletionBody(GenerationBody):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: int | bool | None = None

    def params(self) -> SamplingParams:
        # Zero still asks for the sampled token's log-probability, so it differs from false.
        top = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        if self.suffix and self.echo:
            raise RequestError("echo and suffix exclude each other. Give one.", "echo")
        # A plain prompt can have neither of these. They are passed on to be refused by name.
        for_chats = {name: dict(self).get(name) for name in ("tools", "continue_final_message")}
        scored = top if self.echo else None
        return self._params(logprobs=top, prompt_logprobs=scored, suffix=self.suffix, **for_chats)


class ConversationBody(GenerationBody):
    """The fields that chat completions and the Responses API share."""

    most_bytes = MAX_CHAT_BYTES

    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _conversation_params(self, with_logprobs: bool, **overrides: Any) -> SamplingParams:
        if (self.model_extra or {}).get("suffix"):
            refuse("suffix", "Use /v1/completions.")
        count = self.top_logprobs or 0
        check_number(count, "top_logprobs", True, 0, MAX_TOP_LOGPROBS)
        added = ConversationBody.model_fields.keys() - GenerationBody.model_fields.keys()
        given = {name: getattr(self, name) for name in added - {"top_logprobs"}}
        given = {name: value for name, value in given.items() if value is not None}
        return self._params(**given | overrides, logprobs=count if with_logprobs else None)


class ChatBody(ConversationBody):
    messages: SkipValidation[list[dict[str, Any]]]
    logprobs: bool | None = None

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._conversation_params(bool(self.logprobs))


class TokenizeBody(ConversationBody):
    """It takes one of `prompt`, `content` and `messages`. The last is tokenized as in a chat."""

    messages: SkipValidation[list[dict[str, Any]] | None] = None
    # These two are vLLM's.
    prompt: str | None = Field(None, max_length=1_000_000)
    add_special_tokens: bool = True
    # These three are llama.cpp's.
    content: str | None = Field(None, max_length=1_000_000)
    add_special: bool = False
    parse_special: bool = True
    add_generation_prompt: bool = True  # this is vLLM's too

    def params(self) -> SamplingParams:
        closed = {} if self.add_generation_prompt else {"add_generation_prompt": False}
        variables = closed | (self.chat_template_kwargs or {})
        return self._conversation_params(with_logprobs=False, chat_template_kwargs=variables)


class DetokenizeBody(Body):
    tokens: list[int]
