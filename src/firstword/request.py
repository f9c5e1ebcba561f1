"""The public types of a request and its answer: sampling parameters, results and pieces."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from firstword.errors import RequestError

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_IDS = 1024
MAX_BIASES = 300_000  # more than any vocabulary has

FinishReason = Literal["stop", "length", "tool_calls"]
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
CONSTRAINTS = ("schema", "regex", "choice", "grammar")

_FLAGS = ("ignore_eos", "parallel_tool_calls", "continue_final_message")
# Each numeric field maps to (whether it must be a whole number, its minimum, its maximum).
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
    "priority": (True, -(2**31), 2**31 - 1),
    "reasoning_budget": (True, 0, 2**63 - 1),
}


def check_number(value: object, param: str, whole: bool, least: float, most: float) -> None:
    """Raises unless the field `param` holds a number within the bounds, and whole if asked."""
    # Data frames export whole numbers as floats, such as 9.0.
    is_round = isinstance(value, float) and value.is_integer()
    kind = numbers.Integral if whole and not is_round else numbers.Real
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
    """The settings of one request, which docs/library.md describes field by field.

    A field that is None takes the model's default.
    """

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
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    priority: int = 0
    suffix: str | None = None
    adapter: str | None = None

    schema: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, (whole, least, most) in _RANGES.items():
            value, default = getattr(self, name), getattr(SamplingParams, name)
            if value is None:
                self._set(name, default)
            else:
                check_number(value, name, whole, least, most)
                self._set(name, int(value) if whole else float(value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens.", "min_tokens")
        for name in ("tools", "tool_choice", *_FLAGS):
            if getattr(self, name) is None:
                self._set(name, getattr(SamplingParams, name))
        for name in _FLAGS:
            if getattr(self, name) not in (True, False):
                raise RequestError(f"{name} must be true or false.", name)
        for name in ("cache_salt", "regex", "grammar", "suffix", "adapter"):
            if not isinstance(getattr(self, name), str | None):
                raise RequestError(f"{name} must be a string.", name)
        check_text(self.cache_salt or "", "cache_salt")
        self._check_output_settings()
        self._set("stop", _checked_stops(self.stop))
        self._set("stop_token_ids", _checked_stop_ids(self.stop_token_ids))
        self._set("logit_bias", _checked_bias(self.logit_bias))

    def _check_output_settings(self) -> None:
        """Makes the cheap checks on constraints and on the chat template's settings.

        Checking a schema or tools can be slow, so that is done when the prompt is prepared.
        """
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} exclude each other. Give one.", given[1])
        choice = [""] if self.choice is None else self.choice
        if not (isinstance(choice, list | tuple) and choice) or not all(
            isinstance(each, str) for each in choice
        ):
            raise RequestError("choice must be a list of at least one string.", "choice")
        if self.reasoning_effort not in (None, *REASONING_EFFORTS):
            raise RequestError(
                f"reasoning_effort must be one of {', '.join(REASONING_EFFORTS)}.",
                "reasoning_effort",
            )
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")

    @property
    def _constraint(self) -> str | None:
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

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


def _checked_stop_ids(given: object) -> tuple[int, ...]:
    ids = () if given is None else given
    if not isinstance(ids, list | tuple) or len(ids) > MAX_STOP_IDS:
        raise RequestError(
            f"stop_token_ids must be a list of at most {MAX_STOP_IDS:,} ids.", "stop_token_ids"
        )
    for token in ids:
        check_number(token, "stop_token_ids", whole=True, least=0, most=2**31 - 1)
    return tuple(map(int, ids))


def _checked_bias(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise RequestError("logit_bias must map token ids to numbers.", "logit_bias")
    if len(given or ()) > MAX_BIASES:
        raise RequestError(f"logit_bias takes at most {MAX_BIASES:,} tokens.", "logit_bias")
    bias = {}
    for key, value in (given or {}).items():
        # The keys of a JSON object are strings, so a token id may arrive as one.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key
        if not isinstance(token, numbers.Integral) or int(token) < 0:
            raise RequestError(f"logit_bias key {key!r:.40} is not a token id.", "logit_bias")
        check_number(value, "logit_bias", whole=False, least=-100, most=100)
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
    """How long an answer took, and how well speculative decoding did on it."""

    queue_s: float
    prefill_s: float
    ttft_s: float  # The time to the first token is queue_s plus prefill_s.
    tpot_s: float  # The time per output token is the mean gap between tokens, or 0 if only one.
    total_s: float
    drafted_tokens: int  # The model verified this many draft tokens,
    accepted_tokens: int  # and accepted this many of them.


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's call of a tool. `arguments` is JSON text; in a Piece, the next part of it."""

    index: int
    id: str
    name: str
    arguments: str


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
    reasoning: str
    reasoning_tokens: int
    tool_calls: list[ToolCall]
    stop_string: str | None = None  # the one of `stop` that ended the answer


@dataclass(frozen=True, slots=True)
class RerankResult:
    """A document's place in the list that was given, and how well it fits the query."""

    index: int
    score: float


class Piece(str):
    """Streamed text, possibly empty, with the tokens made since the piece before.

    Only an answer's first piece has the prompt's fields, and only its last has `result`.
    """

    choice: int
    token_ids: list[int]
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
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


class PrefillProgress(Piece):
    """An empty piece that says how far a long prompt has got. It comes only if it is asked for."""

    total: int  # the prompt's tokens
    cached: int  # those that were found in the prefix cache
    processed: int  # those that are done, the cached ones included
    elapsed_s: float  # since the prompt's first step began

    @property
    def remaining_s(self) -> float:
        """Extrapolates the pace so far, although later tokens are a little slower."""
        return self.elapsed_s * (self.total - self.processed) / max(1, self.processed - self.cached)


def result_fields(result: Result) -> dict[str, Any]:
    """Returns a result as the JSON object that `run --json` prints and a batch records."""
    record: dict[str, Any] = {
        "text": result.text,
        "token_ids": result.token_ids,
        "prompt_token_ids": result.prompt_token_ids,
        "finish_reason": result.finish_reason,
        "timings": asdict(result.timings),
    }
    if result.reasoning:
        record["reasoning"] = result.reasoning
    if result.tool_calls:
        record["tool_calls"] = list(map(asdict, result.tool_calls))
    for name in ("logprobs", "prompt_logprobs"):
        if (entries := getattr(result, name)) is not None:
            record[name] = [entry and asdict(entry) for entry in entries]
    return record
