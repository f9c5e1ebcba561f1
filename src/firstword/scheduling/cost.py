"""Predicts how long a step takes, from the engine's own timings."""

import operator
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

# A fit takes as long as the rest of a step's Python, so only a new kind of step gets one at once.
_REFIT_STEPS = 32
_UNASKED_REFIT_STEPS = 256  # `ratio` needs fits too, even while nobody asks for a prediction


class StepSize(NamedTuple):
    """The quantities that a step's time is linear in."""

    steps: int = 1  # each reads the weights once
    rows: int = 0
    logit_rows: int = 0
    context: int = 0  # positions read from the cache
    attended: int = 0  # pairs of a row and a position

    def plus(self, start: int, rows: int, logit_rows: int) -> "StepSize":
        return StepSize(
            self.steps,
            self.rows + rows,
            self.logit_rows + logit_rows,
            self.context + start + rows,
            self.attended + rows * start + rows * (rows + 1) // 2,
        )


class CostModel:
    def __init__(self) -> None:
        # A few recent steps of each size, so that a million decode steps do not push out what
        # one long prompt taught us.
        self._samples: dict[tuple[int, int], deque[tuple[StepSize, float]]] = defaultdict(
            lambda: deque(maxlen=4)
        )
        self._latest: deque[tuple[StepSize, float]] = deque(maxlen=5)
        self._rates = [0.0] * len(StepSize._fields)
        self._staleness = 0  # it grows with each step since the last fit
        self._pace: float | None = 1.0  # real over fitted time; None if it is out of date
        self.most_rows_seen = 0
        self.steps_alike = 0  # the latest so many steps have all had the same number of rows

    def observe(self, size: StepSize, seconds: float) -> None:
        sample = size, max(seconds, 1e-6)
        bucket = self._samples[size.rows.bit_length(), (size.attended // size.rows).bit_length()]
        self._staleness += _REFIT_STEPS if len(bucket) < 2 else 1
        bucket.append(sample)
        is_alike = self._latest and self._latest[-1][0].rows == size.rows
        self.steps_alike = self.steps_alike + 1 if is_alike else 1
        self._latest.append(sample)
        self.most_rows_seen = max(self.most_rows_seen, size.rows)
        self._pace = None
        if self._staleness >= _UNASKED_REFIT_STEPS:
            self._rates, self._staleness = self._fit(), 0

    def predict_s(self, size: StepSize) -> float:
        """Predicts a step's seconds. The prediction is 0 until a step has been observed."""
        if self._pace is None:
            if self._staleness >= _REFIT_STEPS:
                self._rates, self._staleness = self._fit(), 0
            # Follow at once a machine that has become busier or quieter.
            paces = sorted(seconds / _dot(self._rates, past) for past, seconds in self._latest)
            self._pace = paces[len(paces) // 2]
        return self._pace * _dot(self._rates, size)

    def ratio(self, size: StepSize, other: StepSize) -> float:
        """The ratio of two steps' times, by the last fit. It is safe on any thread."""
        rates = self._rates
        return _dot(rates, size) / _dot(rates, other) if any(rates) else 1

    def _fit(self) -> list[float]:
        """Fits the rates by least squares on the relative error, keeping them positive."""
        rates = np.zeros(len(StepSize._fields))
        samples = [sample for bucket in self._samples.values() for sample in bucket]
        shares = np.array([size for size, _ in samples]) / [[seconds] for _, seconds in samples]
        sizes = np.linalg.norm(shares, axis=0)
        active = sizes > 0
        # While each step has had one row of logits, its cost is a guess. A high guess would keep
        # every draft out, and so never be corrected.
        if all(size.logit_rows == size.steps for size, _ in samples):
            active[StepSize._fields.index("logit_rows")] = False
        while active.any():
            # The ridge spreads the time over causes that the samples cannot tell apart yet.
            columns = shares[:, active] / sizes[active]
            ridge = columns.T @ columns + 1e-4 * np.eye(columns.shape[1])
            rates[:] = 0
            rates[active] = np.linalg.solve(ridge, columns.sum(axis=0)) / sizes[active]
            if rates.min() >= 0:
                break
            active[np.argmin(rates * sizes)] = False
        # A floor, so that no step is predicted to take no time.
        return [max(rate, 1e-12) for rate in rates.tolist()]


def _dot(rates: list[float], size: StepSize) -> float:
    return float(sum(map(operator.mul, rates, size)))
