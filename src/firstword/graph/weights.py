"""Descriptions of a checkpoint's weights. A model holds only these, so a config can build it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar


@dataclass(frozen=True)
class Weight:
    """The rows first_row:first_row + rows of the checkpoint's tensor `name`."""

    name: str
    rows: int
    first_row: int = 0
    stored_rows: int | None = None  # of the whole tensor, if this is only a part of it

    def part(self, rows: range) -> Self:
        if len(rows) == self.rows:
            return self
        first_row, stored_rows = self.first_row + rows.start, self.stored_rows or self.rows
        return replace(self, rows=len(rows), first_row=first_row, stored_rows=stored_rows)

    def split(self, widths: Sequence[int]) -> list[Self]:
        """Cuts up a tensor that fuses several, such as Q, K and V."""
        starts = (sum(widths[:index]) for index in range(len(widths)))
        return [self.part(range(at, at + width)) for at, width in zip(starts, widths, strict=True)]

    def contains(self, other: "Weight") -> bool:
        offset = other.first_row - self.first_row
        return self.name == other.name and 0 <= offset <= self.rows - other.rows

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.stored_rows or self.rows,)


@dataclass(frozen=True, kw_only=True)
class Vector(Weight):
    # This turns the stored numbers into those that operations take.
    adjust: Literal["plus_one", "negative_exp", "finite"] | None = None

    @property
    def size(self) -> int:
        return self.rows * math.prod(self.stored_shape[1:])


@dataclass(frozen=True, kw_only=True)
class Filter(Vector):
    """A small table of [row, tap] that is kept as floats, such as a convolution's filter."""

    taps: int  # In a convolution, the tap for the earliest position comes first.

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.rows, self.taps


@dataclass(frozen=True, kw_only=True)
class Matrix(Weight):
    """A matrix has a row for each output and a column for each input."""

    columns: int
    transposed: bool = False  # the checkpoint stores it as [input, output]
    keep_floats: bool = False  # it is too small to be worth quantizing

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.stored_rows or self.rows, self.columns)


W = TypeVar("W", bound=Weight)


def find_wholes(parts: Iterable[W], candidates: Iterable[W]) -> dict[W, W]:
    """Maps each part to the largest of the candidates that contains it."""
    by_name = defaultdict(list)
    for candidate in sorted(candidates, key=lambda weight: -weight.rows):
        by_name[candidate.name].append(candidate)
    return {part: next(c for c in by_name[part.name] if c.contains(part)) for part in parts}
