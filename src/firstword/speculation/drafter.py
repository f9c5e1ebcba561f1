"""What drafters share: their interface, a step's budget, and their rates of acceptance."""

from dataclasses import dataclass, field
from typing import Protocol

from firstword.sampling.sampler import Sampler
from firstword.scheduling.sequence import Sequence

MAX_DRAFT_TOKENS = 23
# A draft token must promise this much more than it costs, since both are estimates.
_MARGIN = 1.15
# An accepted draft token is computed again if a wrong one follows it in its step. About this many
# follow it, and they are about as doubtful as itself. Doubtful drafts are short, so at most half of
# the accepted tokens are redone.
_FOLLOWING_TOKENS, _MOST_REDONE_SHARE = 4, 0.5


@dataclass(slots=True)
class Draft:
    """A decoding sequence, and the draft of its next tokens."""

    sequence: Sequence
    sampler: Sampler
    room: int  # the most draft tokens that it may get
    tokens: list[int] = field(default_factory=list)


@dataclass(slots=True)
class DraftBudget:
    """A step's expected tokens and time. A draft token is worth adding if it raises their ratio."""

    tokens: float
    seconds: float
    row_s: float  # the time to check one more draft token
    rows_left: int
    limit_s: float
    redoes: bool = False  # a wrong draft token makes the next step compute the right ones again

    def is_worth(self, chance: float, rows: int = 1, drafting_s: float = 0) -> bool:
        """`chance` is summed over the rows, which belong to different sequences."""
        redone_share = min(_MOST_REDONE_SHARE, _FOLLOWING_TOKENS * (1 - chance / rows))
        redone_rows = redone_share * chance if self.redoes else 0
        cost_s = (rows + redone_rows) * self.row_s + drafting_s
        fits = rows <= self.rows_left and self.seconds + cost_s <= self.limit_s
        return fits and chance * self.seconds > _MARGIN * cost_s * self.tokens

    def take(self, chance: float) -> None:
        self.tokens += chance
        self.seconds += self.row_s
        self.rows_left -= 1


class Drafter(Protocol):
    def propose(self, drafts: list[Draft], budget: DraftBudget) -> None:
        """Adds draft tokens, and learns from the tokens that followed its earlier ones."""

    def forget(self, sequence: Sequence) -> None: ...


class Acceptance:
    """Tracks the recent acceptance rate at each level of confidence, starting from `priors`."""

    def __init__(self, priors: tuple[float, ...]) -> None:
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
