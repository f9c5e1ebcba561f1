"""Turns one job's tokens into pieces of text and a result."""

from collections.abc import Callable, Collection, Iterable

from firstword.engine.job import Job
from firstword.request import FinishReason, Logprob, Piece, Result, SamplingParams
from firstword.text.detokenizer import Detokenizer, StopMatcher
from firstword.text.tokenizer import Tokenizer

Event = Piece | Exception
Sink = Callable[[Event], None]


def in_order(pieces: Iterable[Piece]) -> list[Result]:
    return sorted((piece.result for piece in pieces if piece.result), key=lambda r: r.choice)


class Answer:
    """A job's Listener. Unless `streamed`, the only piece is the last."""

    def __init__(
        self,
        choice: int,
        params: SamplingParams,
        tokenizer: Tokenizer,
        eos_ids: Collection[int],
        sink: Sink,
        streamed: bool,
    ) -> None:
        self._choice, self._params, self._eos_ids = choice, params, eos_ids
        self._sink, self._streamed = sink, streamed
        self._detokenizer = Detokenizer(tokenizer)
        self._control = tokenizer.control
        self._stops = StopMatcher(params.stop)
        self._tokens: list[int] = []
        self._texts: list[str] = []  # one for each token
        self._logprobs: list[Logprob] = []
        self._sent = 0

    def take(self, token: int, logprob: Logprob | None) -> bool:
        self._tokens.append(token)
        if logprob:
            self._logprobs.append(logprob)
        text = "" if token in self._eos_ids else self._detokenizer.feed(token)
        may_stop = len(self._tokens) >= self._params.min_tokens
        self._texts.append(self._stops.feed(text, may_stop) if self._params.stop else text)
        # A control token never reaches the text, so a stop that spells it is matched here.
        return self._stops.stopped or (may_stop and self._control.get(token) in self._params.stop)

    def flush(self, job: Job) -> None:
        if self._streamed:
            self._sink(self._next_piece(job))

    def finish(self, job: Job, reason: FinishReason) -> None:
        self._texts.append(self._stops.release())
        piece, sequence = self._next_piece(job), job.sequence
        piece.result = Result(
            text="".join(self._texts),
            token_ids=self._tokens,
            prompt_token_ids=sequence.tokens[: sequence.prompt_length],
            finish_reason=reason,
            timings=job.timings(),
            choice=self._choice,
            cached_tokens=sequence.num_cached_tokens or 0,
            logprobs=None if self._params.logprobs is None else self._logprobs,
            prompt_logprobs=piece.prompt_logprobs or job.prompt_logprobs(),
        )
        self._sink(piece)

    def fail(self, error: Exception) -> None:
        self._sink(error)

    def _next_piece(self, job: Job) -> Piece:
        sent, self._sent = self._sent, len(self._tokens)
        piece = Piece("".join(self._texts[sent:]), self._choice, self._tokens[sent:])
        if self._params.logprobs is not None:
            piece.logprobs = self._logprobs[sent:]
        if sent == 0:
            piece.prompt_token_ids = job.sequence.tokens[: job.sequence.prompt_length]
            piece.prompt_logprobs = job.prompt_logprobs()
        return piece
