"""Turns the logit rows of a step into tokens and log-probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from firstword.arrays import Floats
from firstword.devices.cpu.isa import Isa
from firstword.request import Logprob
from firstword.sampling.sampler import Sampler, score


@dataclass(slots=True)
class Reading:
    """What to make of one sequence's logit rows: score some known tokens, then perhaps draw."""

    scored: Sequence[int]
    top: int
    sampler: Sampler | None
    guesses: Sequence[int] = ()  # each right one earns another draw
    wanted: bool = True


@dataclass(slots=True)
class Outcome:
    scores: list[Logprob] = field(default_factory=list)
    tokens: list[tuple[int, Logprob | None]] = field(default_factory=list)
    error: Exception | None = None


StepResult = list[Outcome | None]  # None for a reading that is no longer wanted


class LogitReader:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    def read(self, logits: Iterator[Floats], readings: Sequence[Reading]) -> StepResult:
        return [self._read(reading, logits) for reading in readings]

    def _read(self, reading: Reading, logits: Iterator[Floats]) -> Outcome | None:
        rows = islice(
            logits, len(reading.scored) + (reading.sampler is not None) + len(reading.guesses)
        )
        outcome = self._take(reading, rows) if reading.wanted else None
        for _ in rows:  # the next sequence must start at its own rows
            pass
        return outcome

    def _take(self, reading: Reading, rows: Iterator[Floats]) -> Outcome:
        outcome = Outcome()
        try:
            for token in reading.scored:
                outcome.scores.append(score(self.isa, next(rows), token, reading.top))
            if reading.sampler:
                for guess in (*reading.guesses, None):
                    outcome.tokens.append(reading.sampler.draw(next(rows)))
                    if outcome.tokens[-1][0] != guess or reading.sampler.finished:
                        break
        except Exception as error:  # it costs this request alone
            outcome.error = error
        return outcome
