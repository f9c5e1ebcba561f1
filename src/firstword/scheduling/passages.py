"""Chooses the texts that share an encoder's next step.

Requests take turns by tokens, as in self-clocked fair queueing. Each has a due mark, which is the
clock at its arrival plus the tokens of its texts up to the next one, and the lowest mark goes next.
So a short query passes a bulk job at once, and no stream of queries can stop that job.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from firstword.step import Passage, most_passages

T = TypeVar("T")
# To fill a step up, it looks at no more requests than this, so that a long queue costs no time.
_MOST_CONSIDERED = 256


@dataclass(eq=False)
class _Waiting(Generic[T]):
    request: T
    passages: Sequence[Passage]
    due: int
    arrival: int
    index: int = 0  # of the next passage

    def __lt__(self, other: "_Waiting[T]") -> bool:
        return (self.due, self.arrival) < (other.due, other.arrival)

    @property
    def rows(self) -> int:
        return len(self.passages[self.index].tokens)

    @property
    def remaining(self) -> int:
        return len(self.passages) - self.index


class PassageQueue(Generic[T]):
    """The waiting texts. A step takes up to `step_rows` tokens, or else one longer text."""

    def __init__(self, step_rows: int) -> None:
        self._step_rows, self._clock = step_rows, 0
        self._waiting: dict[T, _Waiting[T]] = {}
        self._by_due: list[_Waiting[T]] = []
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: T, passages: Sequence[Passage]) -> None:
        due = self._clock + len(passages[0].tokens)
        self._insert(_Waiting(request, passages, due, next(self._arrivals)))

    def _insert(self, waiting: _Waiting[T]) -> None:
        self._waiting[waiting.request] = waiting
        bisect.insort(self._by_due, waiting)

    def remove(self, request: T) -> None:
        if waiting := self._waiting.pop(request, None):
            del self._by_due[bisect.bisect_left(self._by_due, waiting)]

    def take_step(self, longest: int, passing_rows: int | None = None) -> list[tuple[T, int]]:
        """Gives the request and the index of each text. Those over `longest` tokens must wait.

        While a long text of `passing_rows` runs, each other request may get as many rows.
        """
        latest = math.inf if passing_rows is None else self._clock + passing_rows
        step: list[tuple[T, int]] = []
        rows, ends_a_request = 0, False
        while len(step) < most_passages(self._step_rows):
            room = min(longest, self._step_rows - rows) if step else longest
            # A request that this step completes is not held up by texts of one that it does not.
            fitting = (
                each
                for each in itertools.islice(self._by_due, _MOST_CONSIDERED if step else None)
                if each.rows <= room and (each.remaining == 1 or not ends_a_request)
            )
            chosen = next(fitting, None)
            if not chosen or chosen.due > latest:
                break
            # Those that only fill a step up, or that pass a long text, may be ahead of their turn.
            if not step and passing_rows is None:
                self._clock = max(self._clock, chosen.due)
            step.append((chosen.request, chosen.index))
            rows += chosen.rows
            self.remove(chosen.request)
            if chosen.remaining == 1:
                ends_a_request = True
            else:
                chosen.index += 1
                chosen.due += chosen.rows
                self._insert(chosen)
        return step
