"""Reports the progress of slow work on stderr."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("firstword")
_LOG_EVERY_S = 5


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each of `total` units of work.

    A terminal shows a progress bar. Anywhere else, a line is logged every few seconds.
    """
    if sys.stderr and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda: bar.advance(task)
        return
    done, logged_at = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, logged_at
        done += 1
        if time.monotonic() - logged_at > _LOG_EVERY_S:
            log.info("%s: %d%%", title, 100 * done // total)
            logged_at = time.monotonic()

    yield advance
