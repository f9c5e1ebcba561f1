"""Fills what a step has left after decoding with chunks of prompts."""

import bisect
from typing import NamedTuple

from firstword.scheduling.batch import Batch
from firstword.scheduling.caches.manager import CacheManager
from firstword.scheduling.cost import CostModel
from firstword.scheduling.images import next_unread, whole_span_at
from firstword.scheduling.prefix import Upcoming
from firstword.scheduling.sequence import Chunk, Sequence


class TimeBudget(NamedTuple):
    """Bounds a step that prefills while somebody is decoding."""

    cost: CostModel
    seconds: float
    least_rows: int


class PrefillRoom:
    """The rows and the time that one step still has for prompts."""

    def __init__(
        self,
        batch: Batch,
        caches: list[CacheManager],
        *,
        step_rows: int,
        chunk_rows: int,
        budget: TimeBudget | None,
    ) -> None:
        self._batch, self._caches, self._budget = batch, caches, budget
        self._step_rows, self._chunk_rows = step_rows, chunk_rows
        self.upcoming = Upcoming()
        self.chunks: dict[Sequence, Chunk] = {}
        self.is_full = False

    def add_chunk(self, sequence: Sequence) -> None:
        """Adds as much of a running sequence's prompt as fits."""
        start = sequence.num_started_tokens
        limit = min((c.chunk_limit(sequence) for c in self._caches), default=len(sequence.tokens))
        if unread := next_unread(sequence):
            limit = min(limit, max(start, unread.start))
        end = start + self.rows_that_fit(Chunk(sequence, start, limit))
        if end < limit:
            self.is_full = True
            end = min((cache.cut_chunk(start, end) for cache in self._caches), default=end)
        if sequence.images:
            end = self._around_whole_spans(sequence, start, end, limit)
        if end > start:
            self.chunks[sequence] = Chunk(sequence, start, end)
            self._batch.add(self.chunks[sequence])
            self.upcoming.add(sequence, start, end)

    def _around_whole_spans(self, sequence: Sequence, start: int, end: int, limit: int) -> int:
        """Ends a chunk before a span that cannot be cut, or else after it, whatever that takes."""
        span = whole_span_at(sequence, end)
        if not span or span.start > start:
            return span.start if span else end
        has_rows = span.end - start <= self._step_rows - self._batch.size.rows
        return span.end if has_rows and span.end <= limit else start

    def rows_that_fit(self, wanted: Chunk) -> int:
        batch, budget = self._batch, self._budget
        rows = min(wanted.end - wanted.start, self._chunk_rows, self._step_rows - batch.size.rows)
        if budget:

            def predict_s(count: int) -> float:
                chunk = Chunk(wanted.sequence, wanted.start, wanted.start + count)
                return budget.cost.predict_s(batch.size_with(chunk))

            # Do not trust the cost model far beyond the steps that it has seen.
            trusted = min(rows, 2 * budget.cost.most_rows_seen - batch.size.rows)
            fitting = bisect.bisect_right(range(1, trusted + 1), budget.seconds, key=predict_s)
            rows = min(rows, max(fitting, budget.least_rows - batch.size.rows))
        return max(rows, 0)
