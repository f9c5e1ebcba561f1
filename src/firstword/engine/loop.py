"""The thread that steps an engine, and the way in for every other thread."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from firstword.engine.engine import Engine
from firstword.engine.job import Job
from firstword.errors import UnavailableError

log = logging.getLogger("firstword")


class _Callback(NamedTuple):
    run: Callable[[], None]
    otherwise: Callable[[Exception], None]


class EngineLoop:
    """It calls `wake_readers` after each step, so that a reader is woken once for all its news."""

    def __init__(self, engine: Engine, wake_readers: Callable[[], None]) -> None:
        self.engine = engine
        self._wake_readers = wake_readers
        # It is reentrant because collecting an abandoned stream aborts it, wherever that happens.
        self._changed = threading.Condition(threading.RLock())
        self._arriving: list[Job] = []
        self._leaving: list[Job] = []
        self._callbacks: list[_Callback] = []
        self._stopped: str | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="firstword-engine", daemon=True)
        self._thread.start()

    @property
    def num_waiting(self) -> int:
        return len(self._arriving) + len(self.engine.scheduler.waiting)

    @property
    def num_waiting_requests(self) -> int:
        with self._changed:  # a request would count twice while its jobs are being taken in
            arriving = {job.sequence.request or job for job in self._arriving}
            return len(arriving) + len(self.engine.scheduler.turns.queue)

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

    def post(self, callback: Callable[[], None], otherwise: Callable[[Exception], None]) -> None:
        """Runs the callback on the engine's thread between steps, unless the engine stops first."""
        with self._changed:
            if not self._stopped:
                self._callbacks.append(_Callback(callback, otherwise))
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
            while self._wait_for_work():
                while self._callbacks:
                    self._callbacks[0].run()  # it stays listed, so that it is told if it fails
                    del self._callbacks[0]
                if self.engine.is_busy:
                    self.engine.step(meanwhile=self._wake_readers)
                # Woken readers take the GIL. So the next step starts first, and runs as they do.
                if not (self.engine.is_busy and self.engine.runner.works_in_background):
                    self._wake_readers()
        except UnavailableError as error:
            self.close(str(error))
        except Exception as error:
            log.exception("The engine stopped")
            self.close(f"The engine stopped: {error!r}")
        for _, otherwise in self._callbacks:
            otherwise(UnavailableError(self._stopped))
        for job in self.open_jobs():
            job.listener.fail(UnavailableError(self._stopped))
        self._wake_readers()
        self.engine.close()

    def _wait_for_work(self) -> bool:
        """Takes in arrivals and aborts. Returns False once the loop is to stop."""
        with self._changed:
            while not (
                self.engine.is_busy
                or self._arriving
                or self._leaving
                or self._callbacks
                or self._stopped
            ):
                self._changed.wait()
            for job in self._arriving:
                self.engine.add(job)
            self._arriving.clear()
            while self._leaving:
                self.engine.abort(self._leaving.pop())
            return self._stopped is None
