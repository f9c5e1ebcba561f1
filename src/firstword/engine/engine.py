"""A step: schedule, run, record."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from firstword.devices.device import Runner
from firstword.disk_cache.cache import DiskCache
from firstword.disk_cache.tier import DiskTier
from firstword.engine.drafting import propose_drafts
from firstword.engine.images import TowerTurns
from firstword.engine.job import Job
from firstword.engine.late_listener import LateListener
from firstword.engine.tasks import Generate
from firstword.errors import EngineError, RanksLostError, UnavailableError
from firstword.sampling.sampler import as_logprob
from firstword.scheduling.ahead import PreparedStep
from firstword.scheduling.batch import Batch
from firstword.scheduling.images import awaited
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Chunk, Sequence
from firstword.speculation.draft_model import ModelDrafter
from firstword.speculation.drafter import Drafter
from firstword.step import Sample, StepPlan

log = logging.getLogger("firstword")


@dataclass
class Counters:
    steps: int = 0
    prompt_tokens: int = 0  # of the sequences admitted, cached or not
    cached_tokens: int = 0  # of those, the ones found in the prefix cache
    computed_tokens: int = 0  # rows that went through the model, recomputed ones too
    generated_tokens: int = 0
    drafted_tokens: int = 0  # draft tokens that were checked
    accepted_tokens: int = 0  # of those, the ones that joined an answer
    aborted: int = 0


@dataclass(slots=True)
class _StepInFlight:
    batch: Batch
    plan: StepPlan
    sample_counts: list[int]  # for each chunk
    began: float
    wait: Callable[[], list[Sample]]


class Engine:
    """It is not thread-safe: an EngineLoop owns it."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        drafter: Drafter | None,
        disk_cache: DiskCache | None = None,
        tower: TowerTurns | None = None,
    ) -> None:
        self._tower = tower
        self.scheduler, self.runner, self.drafter = scheduler, runner, drafter
        self.counters = Counters()
        self.jobs: dict[Sequence, Job] = {}
        self._in_flight: deque[_StepInFlight] = deque()
        self._prepared: PreparedStep | None = None
        self._unheard: dict[Job, LateListener] = {}  # these have tokens held back
        self._restarts = runner.restarts
        self.disk = DiskTier(disk_cache, scheduler) if disk_cache else None
        if self.disk:
            scheduler.is_fetching = partial(self.disk.fetch, runner)
            scheduler.stop_a_fetch = self.disk.stop_a_read

    def close(self) -> None:
        """Lets go of the weights, the KV memory and the threads."""
        if self._tower:
            self._tower.stop()
        self._tower = None
        del self.runner, self.drafter, self.scheduler.is_fetching, self.scheduler.stop_a_fetch

    def add(self, job: Job) -> None:
        if self.runner.works_in_background and not job.listener.may_end_answer:
            job.listener = LateListener(job.listener)
        self.jobs[job.sequence] = job
        self.scheduler.add(job.sequence)
        if self.disk and job.shelf:
            self.disk.add(job.sequence, job.shelf)

    def abort(self, job: Job) -> None:
        if job.sequence in self.jobs:
            self.counters.aborted += 1
            self._remove(job)

    @property
    def is_busy(self) -> bool:
        readers = (each for each in (self.disk, self._tower) if each)
        return bool(self.jobs or self._in_flight) or any(each.is_reading for each in readers)

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Starts as many steps as the runner takes, and finishes the oldest.

        In between, it hands out the last step's tokens, calls `meanwhile` and prepares the next.
        """
        if self._another_model_runs_first():
            self._tell_listeners()
            meanwhile()
        self.recover()
        if self.disk:
            self.disk.collect()
        if self._tower:
            self._tower.run_a_piece(
                self.scheduler, lambda s, error: self._fail(self.jobs[s], error)
            )
        while len(self._in_flight) < self.runner.steps_in_flight and self._start_step():
            pass
        self._tell_listeners()
        meanwhile()
        if self._in_flight:
            if self.runner.works_in_background:
                self._prepare_step()
            self._finish_step(self._in_flight.popleft())
        elif not self.scheduler.tower_s:
            # It waits for blocks from the disk or from another replica.
            time.sleep(0.001)

    def _another_model_runs_first(self) -> bool:
        """The last step's tokens must not wait for a drafter, a tower or a neighbour."""
        return (
            isinstance(self.drafter, ModelDrafter)
            or (self._tower is not None and any(map(awaited, self.scheduler.running)))
            or self.runner.waits_for_another_model
        )

    def recover(self) -> None:
        """A runner that has restarted has no KV, so every sequence is computed again."""
        self.runner.wait_until_ready()
        if self._restarts != self.runner.restarts:
            self._restarts = self.runner.restarts
            self._in_flight.clear()
            while self.scheduler.stop_a_fetch():
                pass
            self.scheduler.start_over()

    def _start_step(self) -> bool:
        """Returns whether there was anything to run."""
        prepared, self._prepared = self._prepared, None
        batch = prepared.batch if prepared and prepared.begin() else self._schedule()
        if batch.chunks:
            batch = self._with_draws(batch)
        if not batch.chunks:
            return False
        began = time.perf_counter()
        for chunk in batch.chunks:
            self._count_start(self.jobs[chunk.sequence], chunk, began)
        counts = [len(chunk.prompt_logprob_positions) + len(chunk.draws) for chunk in batch.chunks]
        try:
            if prepared and batch is prepared.batch:
                plan = prepared.plan()
            else:
                plan = batch.plan(self.scheduler.caches)
            wait = self.runner.start(plan)
        except UnavailableError:
            raise
        except Exception as error:
            self._fail_step(batch, error)
        else:
            self._in_flight.append(_StepInFlight(batch, plan, counts, began, wait))
        return True

    def _schedule(self) -> Batch:
        batch = self.scheduler.schedule()
        if self.drafter:
            for sequence in self.scheduler.just_preempted:
                self.drafter.forget(sequence)
        return batch

    def _prepare_step(self) -> None:
        running = self._in_flight[-1]
        self._prepared = PreparedStep.after(running.batch, running.plan, self.scheduler)
        if not self._prepared:
            return
        for chunk in self._prepared.batch.chunks:
            if isinstance(task := self.jobs[chunk.sequence].task, Generate):
                with suppress(Exception):  # `_with_draws` tries again, and fails the job
                    chunk.draws = task.sampler.draws_ahead()

    def _tell_listeners(self) -> None:
        unheard, self._unheard = self._unheard, {}
        for job, listener in unheard.items():
            try:
                listener.catch_up()
            except Exception as error:
                self._fail(job, error)

    def _with_draws(self, batch: Batch) -> Batch:
        """Adds draws, and any draft tokens, to each chunk that reaches its sequence's end."""
        jobs = [self.jobs[chunk.sequence] for chunk in batch.chunks]
        drafts: dict[Job, list[int]] = {}
        try:
            if self.drafter:
                drafts = propose_drafts(batch, jobs, self.scheduler, self.drafter)
        except Exception:  # drafts change no answer, so the step can do without them
            log.exception("Drafting failed")
        kept = []
        for job, chunk in zip(jobs, batch.chunks, strict=True):
            try:
                if chunk.reaches_end and (job in drafts or not chunk.draws):
                    chunk.draws = job.task.draws(drafts.get(job, []))
            except Exception as error:
                self._fail(job, error)
                continue
            if len(chunk.draws) > 1:
                count = self.scheduler.make_room(chunk.sequence, len(chunk.draws) - 1)
                chunk.draft_tokens, chunk.draws = drafts[job][:count], chunk.draws[: count + 1]
            kept.append(chunk)
        return Batch.of(kept) if drafts or len(kept) < len(jobs) else batch

    def _count_start(self, job: Job, chunk: Chunk, now: float) -> None:
        if job.started_at is None:
            job.started_at = now
            self.counters.prompt_tokens += job.sequence.prompt_length
            self.counters.cached_tokens += job.sequence.num_cached_tokens or 0
        job.drafted_tokens += len(chunk.draft_tokens)
        self.counters.drafted_tokens += len(chunk.draft_tokens)

    def _finish_step(self, step: _StepInFlight) -> None:
        try:
            samples, size = step.wait(), step.batch.size
        except RanksLostError:  # the next step recovers, and computes these sequences again
            return
        except UnavailableError:
            raise
        except Exception as error:
            return self._fail_step(step.batch, error)
        self.scheduler.cost.observe(
            size, self.runner.step_seconds(time.perf_counter() - step.began)
        )
        self.counters.steps += 1
        self.counters.computed_tokens += size.rows
        end = 0
        for chunk, count in zip(step.batch.chunks, step.sample_counts, strict=True):
            start, end = end, end + count
            if chunk not in chunk.sequence.in_flight:  # it was aborted or preempted meanwhile
                continue
            job = self.jobs[chunk.sequence]
            try:
                self._record(job, chunk, samples[start:end])
            except Exception as error:
                self._fail(job, error)

    def _record(self, job: Job, chunk: Chunk, samples: list[Sample]) -> None:
        num_given = len(samples) - len(chunk.draws)
        self.scheduler.record(chunk, list(map(as_logprob, samples[:num_given])))
        self._save(job, with_states=chunk.end == job.sequence.prompt_length)
        if not chunk.reaches_end:
            return job.listener.report_progress(job)
        job.first_token_at = job.first_token_at or time.perf_counter()
        accepted_before = job.accepted_tokens
        reason = job.task.advance(job, samples[num_given:], chunk.draft_tokens)
        self.counters.generated_tokens += len(job.sequence.tokens) - chunk.end
        self.counters.accepted_tokens += job.accepted_tokens - accepted_before
        if chunk.draft_tokens:
            self.scheduler.settle_drafts(chunk)
        if reason:
            self._remove(job)
            job.listener.finish(job, reason)
        elif isinstance(job.listener, LateListener):
            self._unheard[job] = job.listener

    def _save(self, job: Job, with_states: bool) -> None:
        """Whatever goes wrong here costs only a later hit."""
        try:
            if self.disk:
                self.disk.save(self.runner, job.sequence, with_states)
        except EngineError:  # the ranks are gone, which the next step deals with
            pass
        except Exception:
            log.exception("Copying blocks for the disk cache failed")

    def _fail_step(self, batch: Batch, error: Exception) -> None:
        """A step that fails has published nothing, so it costs only the jobs that were in it."""
        log.error("A step failed", exc_info=error)
        for chunk in batch.chunks:
            if chunk in chunk.sequence.in_flight:
                reason = f"The step that computed this request failed: {error!r}"
                self._fail(self.jobs[chunk.sequence], EngineError(reason))

    def _fail(self, job: Job, error: Exception) -> None:
        """An error in one job's own work costs that job alone."""
        self._remove(job)
        job.listener.fail(error)

    def _remove(self, job: Job) -> None:
        if self.jobs.pop(job.sequence, None):
            self._prepared = None
            self._unheard.pop(job, None)
            if self.disk:
                self._save(job, with_states=True)
                self.disk.forget(job.sequence)
            self.scheduler.remove(job.sequence)
            if self.drafter:
                self.drafter.forget(job.sequence)
