"""A step: schedule, run, record."""

import time
from dataclasses import dataclass

from firstword.engine.job import Job
from firstword.request import FinishReason
from firstword.scheduling.scheduler import Chunk, Scheduler
from firstword.scheduling.sequence import Sequence
from firstword.worker.worker import Outcome, Reading, Worker


@dataclass
class Counters:
    steps: int = 0
    prompt_tokens: int = 0  # of the sequences admitted, cached or not
    cached_tokens: int = 0  # of those, the ones found in the prefix cache
    computed_tokens: int = 0  # rows that went through the model, recomputed ones too
    generated_tokens: int = 0
    aborted: int = 0


class Engine:
    """Not thread-safe: an EngineLoop owns it."""

    def __init__(self, scheduler: Scheduler, worker: Worker) -> None:
        self.scheduler, self.worker = scheduler, worker
        self.counters = Counters()
        self.jobs: dict[Sequence, Job] = {}

    def add(self, job: Job) -> None:
        self.jobs[job.sequence] = job
        self.scheduler.add(job.sequence)

    def abort(self, job: Job) -> None:
        self.counters.aborted += job.sequence in self.jobs
        self._remove(job)

    def step(self) -> None:
        began = time.perf_counter()
        batch = self.scheduler.schedule()
        jobs = [self.jobs[chunk.sequence] for chunk in batch.chunks]
        readings = [self._begin(*pair, began) for pair in zip(jobs, batch.chunks, strict=True)]
        outcomes = self.worker.execute(batch.plan(), readings)
        self.scheduler.cost.observe(batch.load, time.perf_counter() - began)
        self.counters.steps += 1
        self.counters.computed_tokens += batch.load.rows
        for job, chunk, outcome in zip(jobs, batch.chunks, outcomes, strict=True):
            try:
                self._record(job, chunk, outcome)
            except Exception as error:  # it costs this request alone
                self._remove(job)
                job.listener.fail(error)

    def _begin(self, job: Job, chunk: Chunk, now: float) -> Reading:
        sequence, scored = job.sequence, chunk.scored
        if job.started_at is None:
            job.started_at = now
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.num_cached_tokens or 0
        targets = sequence.tokens[scored.start + 1 : scored.stop + 1] if scored else ()
        return Reading(targets, sequence.score_top or 0, job.sampler if chunk.reaches_end else None)

    def _record(self, job: Job, chunk: Chunk, outcome: Outcome) -> None:
        if outcome.error:
            raise outcome.error
        self.scheduler.record(chunk, outcome.scores)
        if not outcome.tokens:
            return
        job.first_token_at = job.first_token_at or time.perf_counter()
        reason = self._extend(job, outcome)
        if reason:
            self._remove(job)
            job.listener.finish(job, reason)
        else:
            job.listener.flush(job)

    def _extend(self, job: Job, outcome: Outcome) -> FinishReason | None:
        tokens = job.sequence.tokens
        for token, logprob in outcome.tokens:
            if len(tokens) == job.max_length:  # only the prompt's scores were wanted
                break
            tokens.append(token)
            self.counters.generated_tokens += 1
            if job.listener.take(token, logprob) or token in job.eos_ids:
                return "stop"
        return "length" if len(tokens) == job.max_length else None

    def _remove(self, job: Job) -> None:
        if self.jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)
