"""Predicts how long a step takes, from the engine's own timings."""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np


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
        self._rates: list[float] | None = None
        self.most_rows_seen = 0

    def observe(self, load: Load, seconds: float) -> None:
        sample = load, max(seconds, 1e-6)
        self._samples[load.rows.bit_length(), (load.attended // load.rows).bit_length()].append(
            sample
        )
        self._latest.append(sample)
        self.most_rows_seen = max(self.most_rows_seen, load.rows)
        self._rates = None

    def predict_s(self, load: Load) -> float:
        if self._rates is None:
            self._rates = self._fit()
        return _dot(self._rates, load)

    def _fit(self) -> list[float]:
        """Least squares on relative error, with no negative rates."""
        rates = np.zeros(len(Load._fields))
        if not self._samples:
            return list(rates)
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
        # Follow at once a machine that has become busier or quieter.
        fitted = rates.tolist()
        pace = statistics.median(seconds / _dot(fitted, load) for load, seconds in self._latest)
        return [rate * pace for rate in fitted]


def _dot(rates: list[float], load: Load) -> float:
    return sum(rate * amount for rate, amount in zip(rates, load, strict=True))
