"""Carries the pieces of submitted answers from the engines' threads to whoever waits for them."""

import asyncio
import queue
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, Self

from firstword.engine.job import Job
from firstword.errors import EngineError, QueueFullError
from firstword.request import Piece, Result, Timings
from firstword.service.budget import Account, TooLargeError

_PIECE_BYTES = 700  # an unread piece, without the tokens that its answer holds anyway


class Progress(NamedTuple):
    """How far an answer has come. What has not happened yet is timed as if it happened now."""

    timings: Timings
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class LoopWaker:
    """Wakes each event loop once for a step, however many of its submissions have news."""

    def __init__(self) -> None:
        self._due: dict[asyncio.AbstractEventLoop, set[asyncio.Event]] = defaultdict(set)
        self._lock = threading.RLock()  # all engines share it, and so does any `close`

    def add(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        with self._lock:
            self._due[loop].add(event)

    def wake(self) -> None:
        with self._lock:
            while self._due:
                loop, events = self._due.popitem()
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        event.set()


class Submission:
    """The answers to some requests. Iterate over it with `for` or `async for` to get their pieces.

    The first error of any answer stops the others, and iteration raises it from then on. Closing
    it, as `with` does, stops whatever is unfinished. Pieces wait in a queue of its own, so a slow
    reader delays nobody else. They are charged to `account` until they are read.
    """

    def __init__(
        self,
        answers: int,
        waker: LoopWaker,
        account: Account,
        on_done: Callable[[], None] | None = None,
    ) -> None:
        # The service sets these three once it has made the jobs.
        self.abort: Callable[[], None] = lambda: None
        self.jobs: list[weakref.ref[Job]] = []
        self.arrived_at = 0.0  # by time.perf_counter()
        self.abandoned: Progress | None = None  # its progress when it was closed unfinished
        self.account, self._starting_bytes = account, account.held_bytes
        self._answers, self._unread = answers, answers
        self._waker, self._on_done = waker, on_done
        self._events: queue.SimpleQueue[Piece | Exception] = queue.SimpleQueue()
        self._results: list[Result] = []
        self._has_failed = False
        self._async_reader: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None

    def put(self, event: Piece | Exception) -> None:
        """Queues a piece or an error for the reader. Engines call it on their own threads."""
        if self._has_failed:
            return
        if isinstance(event, Exception):
            self._fail(event)
        else:
            try:
                self.account.charge(_PIECE_BYTES, running=True)
            except EngineError as error:
                return self.put(error)
            if event.result:
                self._results.append(event.result)
        self._events.put(event)
        if self._async_reader:
            self._waker.add(*self._async_reader)
        if self._on_done and (self._has_failed or len(self._results) == self._answers):
            self._on_done()

    def _fail(self, error: Exception) -> None:
        self._has_failed = True
        self.abort()
        self._results.clear()
        if isinstance(error, TooLargeError | QueueFullError):
            # Others need the memory now, and its reader may never come back.
            error.__traceback__ = None  # its frames hold the jobs of a whole step
            with suppress(queue.Empty):
                while True:
                    self._events.get_nowait()
            self.account.refund(self.account.held_bytes - self._starting_bytes)

    def results(self) -> list[Result]:
        """Waits for all the answers, and gives them in the order of their requests and choices."""
        with self:
            for _ in self:
                pass
        return sorted(self._results, key=lambda result: result.choice)

    async def results_async(self) -> list[Result]:
        with self:
            async for _ in self:
                pass
        return self.results()

    def progress(self) -> Progress | None:
        """Describes the first unfinished answer, if there is one. It is safe on any thread."""
        finished = {result.choice for result in self._results}
        jobs = (job() for choice, job in enumerate(self.jobs) if choice not in finished)
        if self._has_failed or not (job := next(jobs, None)):
            return None
        prompt, cached = job.sequence.prompt_length, job.sequence.num_cached_tokens or 0
        return Progress(job.timings(), prompt, cached, len(job.sequence.tokens) - prompt)

    def close(self) -> None:
        if len(self._results) < self._answers:
            self.abandoned = self.abandoned or self.progress()
            self.put(EngineError("These answers were closed before they had finished."))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        if not self._unread:
            raise StopIteration
        event = self._events.get()
        if isinstance(event, Exception):
            self._events.put(event)  # nothing follows it, so a later call would wait for ever
            raise event
        self.account.refund(_PIECE_BYTES)
        if event.result:
            self._unread -= 1
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if not self._unread:
            raise StopAsyncIteration
        # The reader is known before the queue is looked at, so no piece can slip in between.
        self._async_reader = self._async_reader or (asyncio.get_running_loop(), asyncio.Event())
        _, has_news = self._async_reader
        if not self._events.empty():
            await asyncio.sleep(0)  # a reader that has fallen behind must not keep the loop
        while self._events.empty():
            has_news.clear()
            await has_news.wait()
        return next(self)
