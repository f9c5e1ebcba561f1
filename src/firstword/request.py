"""What a caller asks for and what comes back."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from firstword.errors import RequestError

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024

FinishReason = Literal["stop", "length"]

# name: (whole numbers only, least, most)
_RANGES: dict[str, tuple[bool, float, float]] = {
    "max_tokens": (True, 0, 2**63 - 1),
    "min_tokens": (True, 0, 2**63 - 1),
    "n": (True, 1, MAX_CHOICES),
    "temperature": (False, 0, 100),
    "top_k": (True, -1, 2**63 - 1),
    "top_p": (False, 0, 1),
    "min_p": (False, 0, 1),
    "seed": (True, -(2**63), 2**64 - 1),
    "repetition_penalty": (False, 0.001, 100),
    "frequency_penalty": (False, -2, 2),
    "presence_penalty": (False, -2, 2),
    "logprobs": (True, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (True, 0, MAX_TOP_LOGPROBS),
}


def check_number(value: object, param: str, whole: bool, least: float, most: float) -> None:
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        span = f"of at least {least}" if most == 2**63 - 1 else f"from {least} to {most}"
        noun = "a whole number" if whole else "a number"
        raise RequestError(f"{param} must be {noun} {span}, not {value!r:.40}.", param)


def check_text(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise RequestError(
            f"{param} holds a lone surrogate at character {cause.start}. Send valid Unicode.", param
        ) from None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to make an answer. None takes the model's default; docs/library.md has each field."""

    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            value, default = getattr(self, name), getattr(SamplingParams, name)
            if value is not None:
                check_number(value, name, *limits)
            self._set(name, default if value is None else (int if limits[0] else float)(value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens.", "min_tokens")
        if self.ignore_eos not in (True, False, None):
            raise RequestError("ignore_eos must be true or false.", "ignore_eos")
        if not isinstance(self.cache_salt, str | None):
            raise RequestError("cache_salt must be a string.", "cache_salt")
        check_text(self.cache_salt or "", "cache_salt")
        self._set("stop", _checked_stops(self.stop))
        self._set("logit_bias", _checked_bias(self.logit_bias))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _checked_stops(given: object) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
        raise RequestError("stop must be a string or a list of strings.", "stop")
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARS for stop in stops):
        raise RequestError(
            f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_CHARS} characters.", "stop"
        )
    check_text("".join(stops), "stop")
    return tuple(stop for stop in stops if stop)


def _checked_bias(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise RequestError("logit_bias must map token ids to numbers.", "logit_bias")
    bias = {}
    for key, value in (given or {}).items():
        # JSON can only spell an id as a string.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key
        if not isinstance(token, numbers.Integral) or int(token) < 0:
            raise RequestError(f"logit_bias key {key!r:.40} is not a token id.", "logit_bias")
        check_number(value, "logit_bias", False, -100, 100)
        bias[int(token)] = float(value)
    return bias


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the raw logits, and the likeliest (id, logprob) pairs."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class Timings:
    queue_s: float
    prefill_s: float
    ttft_s: float
    tpot_s: float
    total_s: float
    drafted_tokens: int  # guesses that were checked
    accepted_tokens: int  # of those, the right ones


@dataclass(frozen=True, slots=True)
class Result:
    """A finished answer. `token_ids` includes the token that ended it; `text` does not."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    timings: Timings
    choice: int
    cached_tokens: int
    logprobs: list[Logprob] | None
    prompt_logprobs: list[Logprob | None] | None


class Piece(str):
    """Streamed text, possibly empty, with the tokens made since the piece before.

    Only an answer's first piece has the prompt's fields, and only its last has `result`.
    """

    choice: int
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    result: Result | None = None

    def __new__(cls, text: str, choice: int = 0, token_ids: Sequence[int] = ()) -> Self:
        piece = super().__new__(cls, text)
        piece.choice, piece.token_ids = choice, list(token_ids)
        return piece

    @property
    def text(self) -> str:
        return str(self)


def result_fields(result: Result) -> dict[str, Any]:
    """A result as the command line prints it."""
    record: dict[str, Any] = {
        "text": result.text,
        "token_ids": result.token_ids,
        "prompt_token_ids": result.prompt_token_ids,
        "finish_reason": result.finish_reason,
        "timings": asdict(result.timings),
    }
    for name in ("logprobs", "prompt_logprobs"):
        if (entries := getattr(result, name)) is not None:
            record[name] = [entry and asdict(entry) for entry in entries]
    return record
