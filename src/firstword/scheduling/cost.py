"""Predicts how long a step takes, from the engine's own timings."""

import operator
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

# A fit takes as long as the rest of a step's Python, so only a new kind of step gets one at once.
_REFIT_STEPS = 32


class Load(NamedTuple):
    """What a step's time is linear in."""

    steps: int = 1  # reading the weights
    rows: int = 0
    logit_rows: int = 0
    context: int = 0  # positions read from the cache
    attended: int = 0  # pairs of a row and a position

    def plus(self, start: int, rows: int, logit_rows: int) -> "Load":
        return Load(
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
        self._samples: dict[tuple[int, int], deque[tuple[Load, float]]] = defaultdict(
            lambda: deque(maxlen=4)
        )
        self._latest: deque[tuple[Load, float]] = deque(maxlen=5)
        self._rates = [0.0] * len(Load._fields)
        self._news = 0  # since the last fit
        self._pace: float | None = 1.0
        self.most_rows_seen = 0

    def observe(self, load: Load, seconds: float) -> None:
        sample = load, max(seconds, 1e-6)
        bucket = self._samples[load.rows.bit_length(), (load.attended // load.rows).bit_length()]
        self._news += _REFIT_STEPS if len(bucket) < 2 else 1
        bucket.append(sample)
        self._latest.append(sample)
        self.most_rows_seen = max(self.most_rows_seen, load.rows)
        self._pace = None

    def predict_s(self, load: Load) -> float:
        """0 until a step has been observed."""
        if self._pace is None:
            if self._news >= _REFIT_STEPS:
                self._rates, self._news = self._fit(), 0
            # Follow at once a machine that has become busier or quieter.
            paces = sorted(seconds / _dot(self._rates, past) for past, seconds in self._latest)
            self._pace = paces[len(paces) // 2]
        return self._pace * _dot(self._rates, load)

    def ratio(self, load: Load, other: Load) -> float:
        """Of their times, by the last fit. Safe on any thread."""
        rates = self._rates
        return _dot(rates, load) / _dot(rates, other) if any(rates) else 1

    def _fit(self) -> list[float]:
        """Least squares on relative error, with no negative rates."""
        rates = np.zeros(len(Load._fields))
        samples = [sample for bucket in self._samples.values() for sample in bucket]
        shares = np.array([load for load, _ in samples]) / [[seconds] for _, seconds in samples]
        sizes = np.linalg.norm(shares, axis=0)
        active = sizes > 0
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


def _dot(rates: list[float], load: Load) -> float:
    return float(sum(map(operator.mul, rates, load)))
