"""One bound on the memory that open requests hold, from their upload to their last byte of reply.

Whoever keeps something for a request charges its estimated size to the request's account.
"""

import math
import threading

from firstword.errors import EngineError, QueueFullError
from firstword.hardware import format_bytes

# A request may hold only a share of what the others leave, so the largest is refused first and a
# small one finds room. The share grows once its answers have begun, so newcomers do not end them.
_STARTING_SHARE, _RUNNING_SHARE = 0.5, 0.9


class TooLargeError(EngineError):
    """A request needs more memory than it could have even if it were alone."""


class Budget:
    def __init__(self, capacity_bytes: float = math.inf) -> None:
        self.capacity_bytes, self.held_bytes = capacity_bytes, 0
        self.lock = threading.RLock()  # it guards all of its accounts too


class Account:
    """What one request holds of a budget. It is safe on any thread."""

    def __init__(self, budget: Budget | None = None) -> None:
        self._budget = budget or Budget()
        self.held_bytes = 0
        self._is_open = True

    def charge(self, size: int, *, running: bool = False) -> None:
        """Takes `size` more bytes, or raises. `running` says that it is for an answer under way."""
        with self._budget.lock:
            if self._is_open:
                self.require_room(size, running=running)
                self.held_bytes += size
                self._budget.held_bytes += size

    def require_passing_room(self, size: int) -> None:
        """Raises unless the request is still open and has room for `size` temporary bytes."""
        self.require_open()
        self.require_room(size, running=True)

    def require_room(self, size: int, *, running: bool = False) -> None:
        """Raises whatever `charge` would, but takes nothing."""
        budget, wanted = self._budget, self.held_bytes + size
        share = _RUNNING_SHARE if running else _STARTING_SHARE
        if wanted > share * budget.capacity_bytes:
            raise TooLargeError(
                "This request is too large: it needs more than "
                f"{format_bytes(int(share * budget.capacity_bytes))} of memory. Ask for fewer "
                "prompts, images, choices or log-probabilities at a time, read a stream as it "
                "comes, or raise the server's --request-memory."
            )
        if wanted > share * (budget.capacity_bytes - budget.held_bytes + self.held_bytes):
            raise QueueFullError(
                "Other requests hold too much of the server's --request-memory. Try again shortly."
            )

    def require_open(self) -> None:
        """Slow work calls this between its parts, so that it ends once nobody waits for it."""
        if not self._is_open:
            raise EngineError("The request was abandoned.")

    def refund(self, size: int) -> None:
        with self._budget.lock:
            size = min(size, self.held_bytes)
            self.held_bytes -= size
            self._budget.held_bytes -= size

    def close(self) -> None:
        """Gives everything back. Later charges, by work that is about to stop, are ignored."""
        with self._budget.lock:
            self._is_open = False
            self.refund(self.held_bytes)


def logprob_bytes(alternatives: int | None) -> int:
    """Returns the size of one token's `Logprob`, or 0 if none is wanted."""
    return 0 if alternatives is None else 170 + 130 * alternatives
