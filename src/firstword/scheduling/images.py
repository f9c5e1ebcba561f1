"""What the images of a prompt mean for its chunks, and what they bring to a step."""

import numpy as np

from firstword.arrays import Floats
from firstword.images.layout import ImageSpan
from firstword.scheduling.sequence import Sequence
from firstword.step import IMAGE_MARKS, IMAGE_VECTORS, ROPE_AXES, ROPE_SHIFTS, GivenRows


def next_unread(sequence: Sequence) -> ImageSpan | None:
    """The first span ahead of the sequence whose vectors the tower has yet to make."""
    start, read = sequence.num_started_tokens, sequence.image_vectors
    return next((span for span in sequence.images if span.end > start and span not in read), None)


def awaited(sequence: Sequence) -> ImageSpan | None:
    """The span without whose vectors the sequence cannot go on."""
    span = next_unread(sequence) if sequence.images else None
    return span if span and span.start <= sequence.num_started_tokens else None


def whole_span_at(sequence: Sequence, position: int) -> ImageSpan | None:
    """The span that holds this position, if its rows must share a step."""
    return next((s for s in sequence.images if s.is_whole and s.start <= position < s.end), None)


def rows_needed_at_once(sequence: Sequence) -> int:
    """How many rows the sequence's next chunk must have for an image that is ready, or else 0."""
    span = whole_span_at(sequence, sequence.num_started_tokens)
    return span.end - sequence.num_started_tokens if span and span in sequence.image_vectors else 0


class ImageRows:
    """Collects what images bring to a step, and puts stand-ins into its `tokens`."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self.given: list[GivenRows] = []
        self._ahead: dict[int, int] = {}

    @property
    def rows_ahead(self) -> list[int]:
        return [self._ahead.get(row, 0) for row in range(len(self._tokens))] if self._ahead else []

    def add(self, sequence: Sequence, positions: range, first_row: int) -> None:
        for span in sequence.images:
            start, end = max(span.start, positions.start), min(span.end, positions.stop)
            if start >= end:
                continue
            row, count = first_row + start - positions.start, end - start
            vectors = sequence.image_vectors[span][start - span.start :][:count]
            marks = np.full((count, 1), -1, np.float32)
            self.given += GivenRows(IMAGE_VECTORS, row, vectors), GivenRows(IMAGE_MARKS, row, marks)
            self._tokens[row : row + count] = [span.stand_in] * count
            if span.is_whole:
                self._ahead.update((row + i, span.end - 1 - start - i) for i in range(count))
        if sequence.images[0].columns:
            self.given.append(GivenRows(ROPE_SHIFTS, first_row, _shifts(sequence, positions)))


def _shifts(sequence: Sequence, positions: range) -> Floats:
    """Gives each row's M-RoPE position on the three axes, less its position in the sequence.

    An image takes only as many positions as its longer side has tokens.
    """
    shifts = np.zeros((len(positions), ROPE_AXES), np.float32)
    for span in sequence.images:
        length, offset = span.end - span.start, span.start - positions.start
        first, end = (min(max(0, row), len(positions)) for row in (offset, offset + length))
        if first < end:
            index = np.arange(first, end) - offset
            shifts[first:end] += np.stack([0 * index, *np.divmod(index, span.columns)], axis=1)
            shifts[first:end] -= index[:, None]
        shifts[end:] += max(span.columns, length // span.columns) - length
    return shifts
