"""The request body of /infill, and its translation into a prompt and SamplingParams."""

from typing import Any

from pydantic import Field

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.server.bodies import Body
from firstword.service.fields import LLAMA_CPP_CONSTRAINTS, read_constraint, read_llama_cpp, respell
from firstword.text.infill import Infill

_RANDOM_SEEDS = (-1, 2**32 - 1)


class InfillBody(Body):
    input_prefix: str
    input_suffix: str
    input_extra: list[dict[str, Any]] | None = None
    prompt: str | None = None  # the part of the cursor's line that comes before the cursor
    stream: bool | None = None
    response_fields: list[str] | None = Field(None, max_length=64)
    n_indent: int | None = Field(None, le=10_000)
    t_max_predict_ms: float | None = None

    max_tokens: int | None = None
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
    priority: int | None = None

    def infill(self) -> Infill:
        files = []
        for chunk in self.input_extra or ():
            name, text = chunk.get("filename") or "snippet", chunk.get("text")
            if not isinstance(name, str) or not isinstance(text, str):
                problem = "Each of input_extra needs a string as its text, and as any filename."
                raise RequestError(problem, "input_extra")
            files.append((name, text))
        return Infill(self.input_prefix + (self.prompt or ""), self.input_suffix, files)

    def params(self) -> SamplingParams:
        same = InfillBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        given = {name: getattr(self, name) for name in same}
        # Editors may ask for several suggestions, but one serves them too.
        given |= read_llama_cpp(dict(self) | {"n_cmpl": None})
        given |= read_constraint(dict(self), LLAMA_CPP_CONSTRAINTS)[0]
        if given["max_tokens"] is None:
            given["max_tokens"] = -1
        if self.seed in _RANDOM_SEEDS:
            given["seed"] = None
        return SamplingParams(**respell(given, is_chat=False), suffix=self.input_suffix)
