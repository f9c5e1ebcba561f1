"""One answer, as the engine sees it: its tokens, its task, its times and somebody to tell."""

import time
from dataclasses import dataclass, field, replace
from typing import Protocol

from firstword.disk_cache.cache import Shelf
from firstword.request import FinishReason, Logprob, Timings
from firstword.scheduling.sequence import Sequence
from firstword.step import Draw, Sample


class Task(Protocol):
    """What a job does whenever all of its known tokens have been computed. See tasks.py."""

    def for_choice(self, choice: int) -> "Task":
        """Returns the task of one of the request's `n` answers, with a state of its own."""

    def draws(self, draft_tokens: list[int]) -> list[Draw]:
        """Says what the step is to make of the last token's logits, and of each draft token's.

        If it gives too few for the draft tokens, the last of those are left out of the step.
        """

    def advance(
        self, job: "Job", samples: list[Sample], draft_tokens: list[int]
    ) -> FinishReason | None:
        """Takes the outcome of those draws. It returns None if the job goes on."""


class Listener(Protocol):
    """It is called on the engine's thread, so it must not block."""

    may_end_answer: bool  # whether `take` can ever return True

    def report_progress(self, job: "Job") -> None:
        """A chunk of the prompt has been computed, and more of it remains."""

    def take(self, token: int, logprob: Logprob | None) -> bool:
        """Returns True to end the answer at this token."""

    def flush(self, job: "Job") -> None:
        """More tokens will follow the one just taken."""

    def finish(self, job: "Job", reason: FinishReason) -> None: ...

    def fail(self, error: Exception) -> None: ...


@dataclass(eq=False)
class Job:
    sequence: Sequence
    task: Task
    listener: Listener
    shelf: Shelf | None = None  # what the disk cache has of its prompt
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
