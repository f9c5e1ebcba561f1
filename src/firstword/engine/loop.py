"""The thread that steps an engine, and the way in for every other thread."""

import logging
import os
import threading
from collections.abc import Callable, Sequence

from firstword.engine.engine import Engine
from firstword.engine.job import Job
from firstword.errors import UnavailableError

log = logging.getLogger("firstword")
Errand = tuple[Callable[[], None], Callable[[Exception], None]]


class EngineLoop:
    """`after_step` runs once listeners have been told, so that they can wake a reader just once."""

    def __init__(self, engine: Engine, after_step: Callable[[], None]) -> None:
        self.engine = engine
        self._after_step = after_step
        # Reentrant, because collecting an abandoned stream aborts it from wherever that happens.
        self._changed = threading.Condition(threading.RLock())
        self._arriving: list[Job] = []
        self._leaving: list[Job] = []
        self._errands: list[Errand] = []
        self._stopped: str | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="firstword-engine", daemon=True)
        self._thread.start()

    @property
    def num_waiting(self) -> int:
        return len(self._arriving) + len(self.engine.scheduler.waiting)

    def open_jobs(self) -> list[Job]:
        return [*self._arriving, *self.engine.jobs.copy().values()]

    def require_running(self) -> None:
        if os.getpid() != self._pid:
            raise UnavailableError(
                "The engine does not survive fork. Make the LLM in this process."
            )
        if self._stopped:
            raise UnavailableError(self._stopped)

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self.require_running()
            self._arriving += jobs
            self._changed.notify()

    def abort(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._leaving += jobs
            self._changed.notify()

    def post(self, errand: Callable[[], None], otherwise: Callable[[Exception], None]) -> None:
        """Runs the errand on the engine's thread, between steps, unless the engine stops first."""
        with self._changed:
            if not self._stopped:
                self._errands.append((errand, otherwise))
                return self._changed.notify()
        otherwise(UnavailableError(self._stopped))

    def close(self, reason: str = "The engine has been shut down.") -> None:
        with self._changed:
            self._stopped = self._stopped or reason
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while self._take_mail():
                while self._errands:
                    self._errands[0][0]()
                    del self._errands[0]
                if self.engine.is_busy:
                    self.engine.step()
                    self._after_step()
        except UnavailableError as error:
            self.close(str(error))
        except Exception as error:
            log.exception("The engine stopped")
            self.close(f"The engine stopped: {error!r}")
        for _, otherwise in self._errands:
            otherwise(UnavailableError(self._stopped))
        for job in self.open_jobs():
            job.listener.fail(UnavailableError(self._stopped))
        self._after_step()
        # This gives back the weights, the KV memory and the threads.
        del self.engine.runner, self.engine.drafter

    def _take_mail(self) -> bool:
        with self._changed:
            while not (
                self.engine.is_busy
                or self._arriving
                or self._leaving
                or self._errands
                or self._stopped
            ):
                self._changed.wait()
            for job in self._arriving:
                self.engine.add(job)
            self._arriving.clear()
            while self._leaving:
                self.engine.abort(self._leaving.pop())
            return self._stopped is None
