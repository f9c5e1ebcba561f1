"""Keeps an answer's text out of the gap between steps, in which only one thread can work."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from firstword.engine.job import Job, Listener
from firstword.request import FinishReason, Logprob


class LateListener:
    """Holds tokens back until `catch_up`, from a listener that never ends its answer."""

    may_end_answer = False

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._held: list[Callable[[], object]] = []

    def catch_up(self) -> None:
        held, self._held = self._held, []  # nothing may follow a call that fails
        for call in held:
            call()

    def report_progress(self, job: Job) -> None:
        self._listener.report_progress(job)

    def take(self, token: int, logprob: Logprob | None) -> bool:
        self._held.append(partial(self._listener.take, token, logprob))
        return False

    def flush(self, job: Job) -> None:
        self._held.append(partial(self._listener.flush, job))

    def finish(self, job: Job, reason: FinishReason) -> None:
        self.catch_up()
        self._listener.finish(job, reason)

    def fail(self, error: Exception) -> None:
        with suppress(Exception):
            self.catch_up()
        self._listener.fail(error)
