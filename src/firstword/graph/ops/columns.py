"""The row operations that only place columns, and do no arithmetic."""

from dataclasses import dataclass

import numpy as np

from firstword.arrays import Floats
from firstword.graph.ops.base import ReferenceStep, RowOp
from firstword.graph.ops.split_rules import ByHead, SplitRule
from firstword.graph.weights import Vector


@dataclass(frozen=True)
class Constant(RowOp):
    """Gives every row the same values."""

    values: Vector | tuple[float, ...]

    @property
    def width(self) -> int:
        return self.values.size if isinstance(self.values, Vector) else len(self.values)

    def output_width(self, *widths: int) -> int:
        return self.width

    def reference(self, step: ReferenceStep) -> Floats:
        values = step.weights[self.values] if isinstance(self.values, Vector) else self.values
        return np.tile(np.array(values, np.float32), (len(step.plan.tokens), 1))


@dataclass(frozen=True)
class Columns(RowOp):
    """Of every `period` columns, keeps `count` from `first` on."""

    first: int
    count: int
    period: int

    def output_width(self, *widths: int) -> int:
        return widths[0] // self.period * self.count

    @property
    def split_rule(self) -> SplitRule:
        return ByHead(self.period, self.count)

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        runs = x.reshape(-1, self.period)[:, self.first : self.first + self.count]
        return runs.reshape(len(x), self.output_width(x.shape[1]))


@dataclass(frozen=True)
class Repeat(RowOp):
    """Puts `times` copies of each column side by side."""

    times: int

    def output_width(self, *widths: int) -> int:
        return widths[0] * self.times

    @property
    def split_rule(self) -> SplitRule:
        return ByHead(1, self.times)

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        return np.repeat(x, self.times, axis=1)


@dataclass(frozen=True)
class Concatenate(RowOp):
    """Each head of the output is that head of the first input, and then that of the second."""

    heads: int

    def output_width(self, *widths: int) -> int:
        return sum(widths)

    def reference(self, step: ReferenceStep, a: Floats, b: Floats) -> Floats:
        by_head = [x.reshape(len(x), self.heads, -1) for x in (a, b)]
        return np.concatenate(by_head, axis=2).reshape(len(a), -1)
