"""A step: schedule, run, record."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from firstword.arrays import Floats
from firstword.devices.cpu.isa import choose_isa
from firstword.devices.device import Runner
from firstword.engine.drafting import with_drafts
from firstword.engine.job import Job
from firstword.errors import RanksLostError
from firstword.request import FinishReason
from firstword.scheduling.batch import Batch
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Chunk, Sequence
from firstword.speculation.drafter import Drafter
from firstword.worker.worker import LogitReader, Outcome, Reading


@dataclass
class Counters:
    steps: int = 0
    prompt_tokens: int = 0  # of the sequences admitted, cached or not
    cached_tokens: int = 0  # of those, the ones found in the prefix cache
    computed_tokens: int = 0  # rows that went through the model, recomputed ones too
    generated_tokens: int = 0
    drafted_tokens: int = 0  # guesses that were checked
    accepted_tokens: int = 0  # of those, the ones that joined an answer
    aborted: int = 0


@dataclass(slots=True)
class _Flight:
    """A step that has begun."""

    batch: Batch
    jobs: list[Job]
    readings: list[Reading]
    began: float
    wait: Callable[[], Iterator[Floats]]


class Engine:
    """Not thread-safe: an EngineLoop owns it."""

    def __init__(self, scheduler: Scheduler, runner: Runner, drafter: Drafter | None) -> None:
        self.scheduler, self.runner, self.drafter = scheduler, runner, drafter
        self._reader, self._restarts = LogitReader(choose_isa()), runner.restarts
        self.counters = Counters()
        self.jobs: dict[Sequence, Job] = {}
        self._flights: deque[_Flight] = deque()

    def add(self, job: Job) -> None:
        self.jobs[job.sequence] = job
        self.scheduler.add(job.sequence)

    def abort(self, job: Job) -> None:
        self.counters.aborted += job.sequence in self.jobs
        self._remove(job)

    @property
    def is_busy(self) -> bool:
        return bool(self.jobs or self._flights)

    def step(self) -> None:
        """Starts as many steps as the worker takes, and finishes the oldest."""
        self.recover()
        while len(self._flights) < self.runner.steps_in_flight and self._launch():
            pass
        if self._flights:
            with suppress(RanksLostError):  # the next step recovers
                self._land(self._flights.popleft())
        else:  # the pool is held by a transfer between replicas
            time.sleep(0.001)

    def recover(self) -> None:
        """A worker that has restarted has no KV, so every sequence is computed again."""
        self.runner.wait_until_ready()
        if self._restarts != self.runner.restarts:
            self._restarts = self.runner.restarts
            self._flights.clear()
            self.scheduler.start_over()

    def _launch(self) -> bool:
        batch = self.scheduler.schedule()
        jobs = [self.jobs[chunk.sequence] for chunk in batch.chunks]
        if self.drafter:
            for sequence in self.scheduler.just_preempted:
                self.drafter.forget(sequence)
        if not jobs:
            return False
        if self.drafter:
            batch = with_drafts(batch, jobs, self.scheduler, self.drafter)
        began = time.perf_counter()
        readings = [self._begin(*pair, began) for pair in zip(jobs, batch.chunks, strict=True)]
        self._flights.append(
            _Flight(
                batch, jobs, readings, began, self.runner.start(batch.plan(self.scheduler.caches))
            )
        )
        return True

    def _land(self, flight: _Flight) -> None:
        batch, logits = flight.batch, flight.wait()
        for reading, chunk in zip(flight.readings, batch.chunks, strict=True):
            reading.wanted = chunk in chunk.sequence.in_flight  # unless aborted or preempted since
        outcomes = self._reader.read(logits, flight.readings)
        self.scheduler.cost.observe(
            batch.size, self.runner.step_seconds(time.perf_counter() - flight.began)
        )
        self.counters.steps += 1
        self.counters.computed_tokens += batch.size.rows
        for job, chunk, outcome in zip(flight.jobs, batch.chunks, outcomes, strict=True):
            try:
                if outcome:
                    self._record(job, chunk, outcome)
            except Exception as error:  # it costs this request alone
                self._remove(job)
                job.listener.fail(error)

    def _begin(self, job: Job, chunk: Chunk, now: float) -> Reading:
        sequence, scored = job.sequence, chunk.prompt_logprob_positions
        if job.started_at is None:
            job.started_at = now
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.num_cached_tokens or 0
        targets = sequence.tokens[scored.start + 1 : scored.stop + 1] if scored else ()
        job.drafted_tokens += len(chunk.draft_tokens)
        self.counters.drafted_tokens += len(chunk.draft_tokens)
        sampler = job.sampler if chunk.reaches_end else None
        return Reading(targets, sequence.prompt_top or 0, sampler, chunk.draft_tokens)

    def _record(self, job: Job, chunk: Chunk, outcome: Outcome) -> None:
        if outcome.error:
            raise outcome.error
        self.scheduler.record(chunk, outcome.scores)
        if not outcome.tokens:
            return
        job.first_token_at = job.first_token_at or time.perf_counter()
        reason = self._extend(job, chunk, outcome)
        if chunk.draft_tokens:
            self.scheduler.settle_drafts(job.sequence)
        if reason:
            self._remove(job)
            job.listener.finish(job, reason)

    def _extend(self, job: Job, chunk: Chunk, outcome: Outcome) -> FinishReason | None:
        """A token at a time, so that an answer is cut and streamed as it is without guesses."""
        tokens = job.sequence.tokens
        if len(tokens) == job.max_length:  # only the prompt's scores were wanted
            return "length"
        complete_at = len(tokens) + len(outcome.tokens) if job.sampler.finished else None
        for (token, logprob), guess in zip(
            outcome.tokens, (*chunk.draft_tokens, None), strict=False
        ):
            tokens.append(token)
            job.accepted_tokens += token == guess
            self.counters.accepted_tokens += token == guess
            self.counters.generated_tokens += 1
            if (
                job.listener.take(token, logprob)
                or token in job.eos_ids
                or len(tokens) == complete_at
            ):
                return "stop"
            if len(tokens) == job.max_length:
                return "length"
            job.listener.flush(job)
        return None

    def _remove(self, job: Job) -> None:
        if self.jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)
            if self.drafter:
                self.drafter.forget(job.sequence)
