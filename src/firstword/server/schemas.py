"""Request bodies. Unknown fields are ignored; those we know and cannot honour are refused."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

from firstword.errors import RequestError
from firstword.request import MAX_TOP_LOGPROBS, SamplingParams, check_number
from firstword.service.fields import read_constraint, refuse, refuse_unsupported


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as failure:
            error = failure.errors()[0]
            param = str(error["loc"][0]) if error["loc"] else None
            raise RequestError(f"{param or 'The body'}: {error['msg']}.", param) from None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Generation(Body):
    """SamplingParams checks the ranges."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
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
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    def constraint(self) -> tuple[dict[str, Any], str | None]:
        return read_constraint(dict(self))

    def _params(self, **own: Any) -> SamplingParams:
        extra = self.model_extra or {}
        refuse_unsupported(extra | {"n": self.n})
        if extra.get("prompt_logprobs") is not None:
            refuse("prompt_logprobs", "Use /v1/completions with echo and logprobs.")
        shared = Generation.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        given = {name: getattr(self, name) for name in shared}
        if self.max_completion_tokens is not None:
            check_number(self.max_completion_tokens, "max_completion_tokens", True, 0, 2**63 - 1)
            given["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**given | self.constraint()[0] | own)


class CompletionBody(Generation):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    echo: bool | None = None
    logprobs: int | bool | None = None

    def params(self) -> SamplingParams:
        top = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        tools = (self.model_extra or {}).get("tools")
        return self._params(logprobs=top, prompt_logprobs=top if self.echo else None, tools=tools)


class Talk(Generation):
    """What chat and the Responses API share."""

    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _talk_params(self, with_logprobs: bool, **own: Any) -> SamplingParams:
        count = self.top_logprobs or 0
        check_number(count, "top_logprobs", True, 0, MAX_TOP_LOGPROBS)
        names = Talk.model_fields.keys() - Generation.model_fields.keys() - {"top_logprobs"}
        given = {name: getattr(self, name) for name in names}
        return self._params(**given | own, logprobs=count if with_logprobs else None)


class ChatBody(Talk):
    messages: SkipValidation[list[dict[str, Any]]]
    logprobs: bool | None = None

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._talk_params(bool(self.logprobs))


class TokenizeBody(Body):
    prompt: str = Field(max_length=1_000_000)
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[int]
