"""One answer, as the engine sees it: tokens, limits, times and somebody to tell."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Protocol

from firstword.request import FinishReason, Logprob, Timings
from firstword.sampling.sampler import Sampler
from firstword.scheduling.sequence import Sequence


class Listener(Protocol):
    """Called on the engine's thread, so it must not block."""

    def take(self, token: int, logprob: Logprob | None) -> bool:
        """True ends the answer at this token."""

    def flush(self, job: "Job") -> None:
        """More tokens will follow the one just taken."""

    def finish(self, job: "Job", reason: FinishReason) -> None: ...

    def fail(self, error: Exception) -> None: ...


@dataclass(eq=False)
class Job:
    sequence: Sequence
    sampler: Sampler
    max_length: int  # of prompt and answer together
    eos_ids: Collection[int]
    listener: Listener
    arrived_at: float = field(default_factory=time.perf_counter)
    started_at: float | None = None
    first_token_at: float | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def prompt_logprobs(self) -> list[Logprob | None] | None:
        top = self.sequence.prompt_top
        if top is None:
            return None
        # Those from the cache may list more alternatives than were asked for.
        return [
            entry and replace(entry, top=entry.top[:top]) for entry in self.sequence.prompt_logprobs
        ]

    def timings(self) -> Timings:
        now = time.perf_counter()
        started, first = self.started_at or now, self.first_token_at or now
        gaps = len(self.sequence.tokens) - self.sequence.prompt_length - 1
        return Timings(
            queue_s=started - self.arrived_at,
            prefill_s=first - started,
            ttft_s=first - self.arrived_at,
            tpot_s=(now - first) / gaps if gaps > 0 else 0.0,
            total_s=now - self.arrived_at,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )
