"""Turns one job's tokens into pieces of text and a result."""

from firstword.engine.job import Job
from firstword.request import FinishReason, Logprob, Piece, PrefillProgress, Result
from firstword.service.budget import logprob_bytes
from firstword.service.preparation import Request
from firstword.service.submission import Submission
from firstword.text.detokenizer import Detokenizer, StopMatcher
from firstword.text.parser import Parser, whole_calls
from firstword.text.tokenizer import Tokenizer

_TOKEN_BYTES = 120  # a generated token's number and text, and their places in several lists


class Answer:
    """A job's listener. Unless it is `streamed`, it sends only one piece, at the end."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        *,
        choice: int,
        submission: Submission,
        streamed: bool,
        with_progress: bool,
        read_only: bool,
    ) -> None:
        params, answer_format = request.params, request.answer_format
        self._turn_ends, stops = request.turn_ends, (*params.stop, *request.turn_ends)
        self.may_end_answer = bool(stops or answer_format.dialect or answer_format.channels)
        self._choice, self._params, self._eos_ids = choice, params, request.eos_ids
        self._sink, self._account = submission.put, submission.account
        self._streamed, self._with_progress = streamed, with_progress
        self._read_only = read_only
        self._detokenizer = Detokenizer(tokenizer)
        self._control, self._markers = tokenizer.control, answer_format.markers
        self._parser, self._stops = Parser(answer_format), StopMatcher(stops)
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []
        self._reasoning_tokens = 0
        self._control_stop: str | None = None  # a stop string that a control token spelled
        self._sent = 0, 0, 0, 0  # how many tokens, texts, pieces of reasoning and calls

    def report_progress(self, job: Job) -> None:
        if self._with_progress and not self._tokens:  # a preempted answer has begun already
            piece, sequence = PrefillProgress("", self._choice), job.sequence
            piece.total, piece.processed = sequence.prompt_length, sequence.num_computed_tokens
            piece.cached, piece.elapsed_s = sequence.num_cached_tokens or 0, job.timings().prefill_s
            self._sink(piece)

    def take(self, token: int, logprob: Logprob | None) -> bool:
        self._account.charge(_TOKEN_BYTES + logprob_bytes(self._params.logprobs), running=True)
        self._tokens.append(token)
        if logprob:
            self._logprobs.append(logprob)
        control, parser = self._control.get(token), self._parser
        was_thinking = parser.is_thinking
        if token not in self._eos_ids:
            is_marker = control in self._markers
            parser.feed(str(control) if is_marker else self._detokenizer.feed(token))
        if was_thinking or parser.is_thinking:
            self._reasoning_tokens = len(self._tokens)
        may_stop = len(self._tokens) >= self._params.min_tokens
        self._take_content(may_stop)
        # A control token never reaches the text, so a stop that spells it is matched here.
        if may_stop and control in self._params.stop:
            self._control_stop = control
        return bool(self._stops.matched or self._control_stop or parser.finished)

    def _take_content(self, may_stop: bool) -> None:
        text = "".join(self._parser.content)
        self._parser.content.clear()
        has_stops = self._params.stop or self._turn_ends
        self._texts.append(self._stops.feed(text, may_stop) if has_stops else text)

    def flush(self, job: Job) -> None:
        if self._streamed:
            self._sink(self._next_piece(job))

    def finish(self, job: Job, reason: FinishReason) -> None:
        if not self._stops.matched:
            self._parser.end()
            self._take_content(may_stop=len(self._tokens) >= self._params.min_tokens)
        self._texts.append(self._stops.release())
        piece, sequence = self._next_piece(job), job.sequence
        calls, stop = whole_calls(self._parser.calls), self._stops.matched or self._control_stop
        piece.result = Result(
            text="".join(self._texts),
            token_ids=self._tokens,
            prompt_token_ids=self._prompt_ids(job),
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            timings=job.timings(),
            choice=self._choice,
            cached_tokens=sequence.num_cached_tokens or 0,
            logprobs=None if self._params.logprobs is None else self._logprobs,
            prompt_logprobs=piece.prompt_logprobs or job.prompt_logprobs(),
            reasoning="".join(self._parser.reasoning),
            reasoning_tokens=self._reasoning_tokens,
            tool_calls=calls,
            stop_string=None if stop in self._turn_ends else stop,
        )
        self._sink(piece)

    def fail(self, error: Exception) -> None:
        self._sink(error)

    def _prompt_ids(self, job: Job) -> list[int]:
        return job.sequence.prompt if self._read_only else list(job.sequence.prompt)

    def _next_piece(self, job: Job) -> Piece:
        parser, (tokens, texts, reasoning, calls) = self._parser, self._sent
        self._sent = len(self._tokens), len(self._texts), len(parser.reasoning), len(parser.calls)
        piece = Piece("".join(self._texts[texts:]), self._choice, self._tokens[tokens:])
        if self._markers:
            piece.reasoning = "".join(parser.reasoning[reasoning:])
            piece.tool_calls = whole_calls(parser.calls[calls:])
        if self._params.logprobs is not None:
            piece.logprobs = self._logprobs[tokens:]
        if tokens == 0:
            piece.prompt_token_ids = self._prompt_ids(job)
            piece.prompt_logprobs = job.prompt_logprobs()
        return piece
