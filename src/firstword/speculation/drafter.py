"""What drafters share: their interface, a step's budget, and a record of how often they are right.

A guess is kept only if it equals the target model's own choice. Nothing in this package can change
an answer, only how soon it comes.
"""

from collections.abc import Sequence as Row
from dataclasses import dataclass, field
from typing import Protocol

from firstword.sampling.sampler import Sampler
from firstword.scheduling.sequence import Sequence

MAX_GUESSES = 23
# A guess must promise this much more than it costs, since both are estimates.
_MARGIN = 1.15


@dataclass(slots=True)
class Draft:
    """A decoding sequence, and the guesses at its next tokens."""

    sequence: Sequence
    sampler: Sampler
    room: int
    guesses: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Budget:
    """A step's expected tokens and time. A guess is worth it if it raises their ratio."""

    tokens: float
    seconds: float
    row_s: float  # to check one more guess
    rows_left: int
    limit_s: float

    def is_worth(self, chance: float, rows: int = 1, drafting_s: float = 0) -> bool:
        cost_s = rows * self.row_s + drafting_s
        fits = rows <= self.rows_left and self.seconds + cost_s <= self.limit_s
        return fits and chance * self.seconds > _MARGIN * cost_s * self.tokens

    def take(self, chance: float) -> None:
        self.tokens += chance
        self.seconds += self.row_s
        self.rows_left -= 1


class Drafter(Protocol):
    def propose(self, drafts: list[Draft], budget: Budget) -> None:
        """Adds guesses, and learns from the tokens that followed its earlier ones."""

    def forget(self, sequence: Sequence) -> None: ...


class Acceptance:
    """The recent share of right guesses at each level of confidence. It starts at `priors`."""

    def __init__(self, priors: Row[float]) -> None:
        self._priors = list(priors)
        self.chances = list(priors)
        self._weights = [3.0] * len(priors)

    def observe(self, level: int, right: bool) -> None:
        self._weights[level] = min(self._weights[level] + 1, 24)
        self.chances[level] += (right - self.chances[level]) / self._weights[level]

    def relax(self) -> None:
        """Drifts back to the priors, so that a drafter that was dropped gets another try."""
        for level, prior in enumerate(self._priors):
            self.chances[level] += (prior - self.chances[level]) / 200
