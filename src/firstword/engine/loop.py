"""The thread that steps the engine, and the way in for every other thread."""

import logging
import os
import threading
from collections.abc import Callable, Sequence

from firstword.engine.engine import Engine
from firstword.engine.job import Job
from firstword.errors import QueueFullError, UnavailableError

log = logging.getLogger("firstword")


class EngineLoop:
    """`after_step` runs once listeners have been told, so that they can wake a reader just once."""

    def __init__(self, engine: Engine, after_step: Callable[[], None]) -> None:
        self.engine = engine
        self._after_step = after_step
        # Reentrant, because collecting an abandoned stream aborts it from wherever that happens.
        self._changed = threading.Condition(threading.RLock())
        self._arriving: list[Job] = []
        self._leaving: list[Job] = []
        self._stopped: str | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="firstword-engine", daemon=True)
        self._thread.start()

    @property
    def num_waiting(self) -> int:
        return len(self._arriving) + len(self.engine.scheduler.waiting)

    def require_room(self, max_queue: int | None) -> None:
        if self._stopped:
            raise UnavailableError(self._stopped)
        if max_queue is not None and self.num_waiting >= max_queue:
            raise QueueFullError(f"{self.num_waiting} requests are waiting. Try again shortly.")

    def submit(self, jobs: Sequence[Job], max_queue: int | None = None) -> None:
        if os.getpid() != self._pid:
            raise UnavailableError(
                "The engine does not survive fork. Make the LLM in this process."
            )
        with self._changed:
            self.require_room(max_queue)
            self._arriving += jobs
            self._changed.notify()

    def abort(self, jobs: Sequence[Job]) -> None:
        """Finished jobs are left alone. The others' listeners hear nothing more."""
        with self._changed:
            self._leaving += jobs
            self._changed.notify()

    def close(self, reason: str = "The engine has been shut down.") -> None:
        with self._changed:
            self._stopped = self._stopped or reason
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while self._take_mail():
                if self.engine.jobs:
                    self.engine.step()
                    self._after_step()
        except Exception as error:
            log.exception("The engine stopped")
            self.close(f"The engine stopped: {error!r}")
        for job in [*self.engine.jobs.values(), *self._arriving]:
            job.listener.fail(UnavailableError(self._stopped))
        self._after_step()
        del (
            self.engine.worker,
            self.engine.drafter,
        )  # gives back the weights, the KV memory and the threads

    def _take_mail(self) -> bool:
        with self._changed:
            while not (self.engine.jobs or self._arriving or self._leaving or self._stopped):
                self._changed.wait()
            for job in self._arriving:
                self.engine.add(job)
            self._arriving.clear()
            while self._leaving:
                self.engine.abort(self._leaving.pop())
            return self._stopped is None
