"""The engine of an encoder: a thread that packs whole texts into steps, and runs them."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from firstword.arrays import Floats
from firstword.devices.device import Runner
from firstword.engine.engine import Counters
from firstword.errors import EngineError, QueueFullError, UnavailableError
from firstword.scheduling.passages import PassageQueue
from firstword.step import Passage, StepPlan

log = logging.getLogger("firstword")


@dataclass(eq=False)
class _Job:
    passages: Sequence[Passage]
    finish: Callable[[Floats], Floats]
    outputs: Floats
    future: Future[Floats] = field(default_factory=Future)
    computed: int = 0


class EncoderEngine:
    """Every method is safe on any thread. It takes work once it has been started."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.num_running = 0  # the texts of the present step
        # It is reentrant because a future's callbacks run wherever it is settled or cancelled.
        self._changed = threading.Condition(threading.RLock())
        self._long_rows = 0  # of the latest text that the long runner took
        self._jobs: set[_Job] = set()
        self._stopped: str | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="firstword-engine", daemon=True)

    def start(self, runner: Runner, long_runner: Runner | None, step_rows: int) -> None:
        self.runner, self._long_runner = runner, long_runner
        self._queue = PassageQueue[_Job](step_rows)
        self._thread.start()

    @property
    def num_waiting(self) -> int:
        return len(self._queue)

    def require_room(self, max_queue: int | None, preparing: int = 0) -> None:
        if os.getpid() != self._pid:
            raise UnavailableError(
                "The engine does not survive fork. Make the LLM in this process."
            )
        if self._stopped:
            raise UnavailableError(self._stopped)
        if max_queue is not None and self.num_waiting + preparing >= max_queue:
            raise QueueFullError(f"{max_queue} requests are waiting. Try again shortly.")

    def submit(
        self, passages: Sequence[Passage], finish: Callable[[Floats], Floats], width: int
    ) -> Future[Floats]:
        """Gives a row for each passage: the `width` numbers that `finish` makes of its output.

        Cancelling the future drops the passages that have not been run.
        """
        job = _Job(passages, finish, np.empty((len(passages), width), np.float32))
        if not passages:
            job.future.set_result(job.outputs)
            return job.future
        with self._changed:
            self.require_room(max_queue=None)
            self._jobs.add(job)
            self._queue.add(job, passages)
            self._changed.notify()
        job.future.add_done_callback(partial(self._drop_if_cancelled, weakref.ref(job)))
        return job.future

    def _drop_if_cancelled(self, reference: "weakref.ref[_Job]", future: Future[Floats]) -> None:
        """The reference is weak, since a future that kept its job would keep all its texts."""
        with self._changed:
            if future.cancelled() and (job := reference()) and job in self._jobs:
                self.counters.aborted += 1
                self._end(job)

    def close(self, reason: str = "The engine has been shut down.") -> None:
        with self._changed:
            self._stopped = self._stopped or reason
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def run_short_step(self) -> None:
        """The long runner calls this between its stages, on the engine's thread."""
        if self._stopped:
            raise UnavailableError(self._stopped)
        self._step(self.runner.step_rows, passing_rows=self._long_rows)

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                self._step((self._long_runner or self.runner).step_rows)
        except Exception as error:
            log.exception("The engine stopped")
            self.close(f"The engine stopped: {error!r}")
        for job in list(self._jobs):
            self._end(job, UnavailableError(self._stopped))
        del self.runner, self._long_runner

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._queue) or self._stopped)
            return self._stopped is None

    def _step(self, longest: int, passing_rows: int | None = None) -> None:
        with self._changed:
            step = self._queue.take_step(longest, passing_rows)
        if not step:
            return
        runner, passages = self.runner, [job.passages[index] for job, index in step]
        if self._long_runner and len(passages[0].tokens) > runner.step_rows:
            runner, self._long_rows = self._long_runner, len(passages[0].tokens)
        self.num_running += len(step)
        try:
            plan = StepPlan.of_passages(runner.groups, passages)
            for (job, index), output in zip(step, runner.outputs(plan), strict=True):
                self._record(job, index, output)
        except Exception as error:  # it costs only the requests that were in this step
            if not isinstance(error, UnavailableError):
                log.error("A step failed", exc_info=error)
                error = EngineError(f"The step that computed this request failed: {error!r}")
            for job, _ in step:
                self._end(job, error)
        finally:
            self.num_running -= len(step)
        self.counters.steps += 1

    def _record(self, job: _Job, index: int, output: Floats) -> None:
        tokens = len(job.passages[index].tokens)
        self.counters.prompt_tokens += tokens
        self.counters.computed_tokens += tokens
        if not np.isfinite(output).all():
            problem = f"The model's output for the text at index {index} is not finite."
            return self._end(job, EngineError(f"{problem} Its files may be damaged."))
        job.outputs[index] = job.finish(output)
        job.computed += 1
        if job.computed == len(job.passages):
            self._end(job)

    def _end(self, job: _Job, error: Exception | None = None) -> None:
        with self._changed:
            self._jobs.discard(job)
            self._queue.remove(job)
        with suppress(InvalidStateError):  # it was cancelled, or has failed already
            if error:
                job.future.set_exception(error)
            else:
                job.future.set_result(job.outputs)
