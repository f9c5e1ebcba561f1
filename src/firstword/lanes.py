"""A thread pool that limits how many tasks work at once, and does not count those that wait."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

_MOST_THREADS = 512  # they start on demand, and nearly all of them would only wait
_this_thread = threading.local()

T = TypeVar("T")


class Lane:
    """Runs `width` pieces of work at a time, not counting those that are `stepping_aside`."""

    def __init__(self, width: int, name: str) -> None:
        self._places = threading.Semaphore(width)
        self._threads = ThreadPoolExecutor(_MOST_THREADS, name)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            _this_thread.places = self._places
            with self._places:
                return work()

        return self._threads.submit(run)

    def shutdown(self, wait: bool) -> None:
        self._threads.shutdown(wait)


@contextmanager
def stepping_aside() -> Iterator[None]:
    """Lets other work have this thread's place in its lane, if it has one, during a long wait.

    The caller must hold no lock that work in the lane may wait for.
    """
    # Outside a lane, a semaphore of its own makes this do nothing.
    places = getattr(_this_thread, "places", None) or threading.Semaphore(0)
    places.release()
    try:
        yield
    finally:
        places.acquire()
