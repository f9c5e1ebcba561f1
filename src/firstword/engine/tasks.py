"""What a request can want back once its prompt has been computed."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from firstword.engine.job import Job
from firstword.request import FinishReason
from firstword.sampling.sampler import Sampler, as_logprob, require_finite
from firstword.step import Draw, Sample


@dataclass(frozen=True, kw_only=True)
class Generate:
    """Samples tokens until the answer ends."""

    sampler: Sampler
    max_length: int  # of the prompt and the answer together
    eos_ids: Collection[int]
    wants_logprobs: bool

    def for_choice(self, choice: int) -> Self:
        return replace(self, sampler=self.sampler.for_choice(choice))

    def draws(self, draft_tokens: list[int]) -> list[Draw]:
        return self.sampler.draws(draft_tokens)

    def advance(
        self, job: Job, samples: list[Sample], draft_tokens: list[int]
    ) -> FinishReason | None:
        """It goes a token at a time, so that an answer is cut and streamed as without drafts."""
        tokens = job.sequence.tokens
        for sample, drafted in zip(samples, (*draft_tokens, None), strict=True):
            require_finite(sample)
            self.sampler.accept(token := sample.token)
            tokens.append(token)
            if token == drafted:
                job.accepted_tokens += 1
            stopped = job.listener.take(token, as_logprob(sample) if self.wants_logprobs else None)
            if stopped or token in self.eos_ids or self.sampler.finished:
                return "stop"
            if len(tokens) == self.max_length:
                return "length"
            job.listener.flush(job)
            if token != drafted:  # the later rows were computed after a wrong token
                break
        return None


@dataclass(frozen=True)
class Score:
    """Only computes the prompt, for its log-probabilities or to leave it in the cache."""

    def for_choice(self, choice: int) -> Self:
        return self

    def draws(self, draft_tokens: list[int]) -> list[Draw]:
        return []

    def advance(
        self, job: Job, samples: list[Sample], draft_tokens: list[int]
    ) -> FinishReason | None:
        return "length"


@dataclass(frozen=True)
class Compare:
    """Reports the log-probability of a candidate for the next token. Each choice takes one."""

    candidates: tuple[int, ...]

    def for_choice(self, choice: int) -> Self:
        return replace(self, candidates=self.candidates[choice:][:1])

    def draws(self, draft_tokens: list[int]) -> list[Draw]:
        return [Draw(top_logprobs=0, given_token=self.candidates[0])]

    def advance(
        self, job: Job, samples: list[Sample], draft_tokens: list[int]
    ) -> FinishReason | None:
        require_finite(sample := samples[0])
        job.sequence.tokens.append(sample.token)
        job.listener.take(sample.token, as_logprob(sample))
        return "length"
