"""Keeps an MPI job running: starts it, and starts it again whenever a rank dies or hangs."""

import logging
import os
import threading
from collections import deque
from dataclasses import asdict

from firstword.config import EngineOptions
from firstword.errors import FirstwordError, ModelError, UnavailableError
from firstword.parallel.channel import Message
from firstword.parallel.launch import check_mpiexec
from firstword.parallel.layout import RankLayout
from firstword.parallel.mpi_job import MpiJob
from firstword.worker.building import Setup

log = logging.getLogger("firstword")

MAX_RESTARTS, _RESTART_WINDOW_S = 3, 600
_PAUSE_S = 10
_OTHER_MODEL = (
    "A rank found another version of the model or of an adapter. Leave their files unchanged, "
    "or pin --revision."
)


class Cluster:
    def __init__(self, model: str, options: EngineOptions, refresh: bool) -> None:
        check_mpiexec()
        self.layout, self._hosts = RankLayout.of(options), options.hosts
        self._order: Message = {"model": model, "options": options.spelled(), "refresh": refresh}
        self._changed = threading.Condition()
        self._closed: str | None = None
        self.restarts, self._pid = 0, os.getpid()
        self.job = self._newest = MpiJob(self.layout, self._hosts, self._order)
        try:
            self._wait_for_same_model(self.job)
            self.setup = Setup.from_fields(self.job.reports[0]["setup"])
        except BaseException:
            self.close()
            raise
        self._order |= {"earlier_setup": asdict(self.setup), "refresh": False}
        threading.Thread(target=self._supervise, name="firstword-supervisor", daemon=True).start()

    def trouble(self) -> str | None:
        """Says why no step can run just now, if none can."""
        error = self.job.error
        return self._closed or (error and f"{error} The ranks are restarting.") or None

    def require_open(self) -> None:
        if self._closed:
            raise UnavailableError(self._closed)

    def running_job(self) -> tuple[MpiJob, int]:
        """Waits through any restart. Gives the job, and how many restarts came before it."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not self.job.error)
            self.require_open()
            return self.job, self.restarts

    def close(self, reason: str = "The engine has been shut down.") -> None:
        if os.getpid() != self._pid:  # a forked child shares the lines, but not the ranks
            return
        with self._changed:
            self._closed = self._closed or reason
            self._changed.notify_all()
            job = self._newest
        job.end(UnavailableError(reason))
        job.ended.wait()

    def _wait_for_same_model(self, job: MpiJob) -> None:
        """Waits for a job's ranks, and raises unless all have loaded what the last good job had."""
        job.wait_until_ready()
        expected = self.job.reports[0]["identity"]
        if any(report["identity"] != expected for report in job.reports.values()):
            job.end(ModelError(_OTHER_MODEL))
            job.wait_until_ready()

    def _supervise(self) -> None:
        recent: deque[float] = deque(maxlen=MAX_RESTARTS)  # the time served at each restart
        served_s, seen = 0.0, None
        while self._newest.ended.wait() and not self._closed:
            cause = self._newest.error
            # Only time in service counts, or failures that take long would be retried for ever.
            if cause is not seen:
                served_s += max(0, self._newest.last_step_at - self._newest.began_at)
            seen = cause
            if len(recent) == MAX_RESTARTS and served_s - recent[0] < _RESTART_WINDOW_S:
                reason = f"{cause} That is after {MAX_RESTARTS} restarts, so we have given up."
                log.error("%s", reason)
                return self.close(reason)
            log.warning("%s Restarting the ranks.", cause)
            recent.append(served_s)
            try:
                with self._changed:
                    if self._closed:
                        return
                    self._newest = MpiJob(self.layout, self._hosts, self._order)
                self._wait_for_same_model(self._newest)
            except (FirstwordError, OSError) as error:
                log.warning("%s", error)
                with self._changed:  # a host or a link may need a moment to come back
                    self._changed.wait_for(lambda: self._closed, _PAUSE_S * len(recent))
                continue
            with self._changed:
                self.job, self.restarts = self._newest, self.restarts + 1
                self._changed.notify_all()
