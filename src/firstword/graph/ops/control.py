"""The operations that steer a step: floats from its plan, its logit rows, and calls to Python."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from firstword.arrays import Floats
from firstword.graph.ops.base import Op, ReferenceStep, Value
from firstword.step import StepPlan

# Such a function gets the step's plan, the step's rows of the inputs, and the output to fill.
HostFunction = Callable[[StepPlan, Sequence[Floats], Floats], None]
PoolingMode = Literal["mean", "max", "mean_sqrt_len_tokens"]


@dataclass(frozen=True)
class Given(Op):
    """The floats that the step's plan brings under this name. Rows that it leaves out are zero."""

    name: str
    width: int

    def output_width(self, *widths: int) -> int:
        return self.width

    def fill(self, plan: StepPlan, out: Floats) -> bool:
        """Writes into rows of zeros, and returns whether the plan has brought anything."""
        own = [rows for rows in plan.given if rows.name == self.name]
        for _, first, values in own:
            if values.shape[1:] != (self.width,) or not 0 <= first <= len(out) - len(values):
                raise ValueError(f"the {self.name} do not fit the step")
            out[first : first + len(values)] = values
        return bool(own)

    def reference(self, step: ReferenceStep) -> Floats:
        out = np.zeros((len(step.plan.tokens), self.width), np.float32)
        self.fill(step.plan, out)
        return out


@dataclass(frozen=True)
class Select(Op):
    """Keeps only the rows that need logits. Everything after it is the graph's head."""

    def output(self, *inputs: Value) -> Value:
        return Value(inputs[0].width, in_head=True)

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        return x[list(step.plan.logit_rows)]


@dataclass(frozen=True)
class Pooling(Select):
    """Pools the rows from each logit row to its sequence's end, and starts the graph's head."""

    mode: PoolingMode

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        offsets = step.plan.row_offsets
        pooled = np.empty((len(step.plan.logit_rows), x.shape[1]), np.float32)
        for first, out in zip(step.plan.logit_rows, pooled, strict=True):
            rows = x[first : offsets[bisect_right(offsets, first)]]
            divisor = len(rows) if self.mode == "mean" else len(rows) ** 0.5
            out[:] = rows.max(axis=0) if self.mode == "max" else rows.sum(axis=0) / divisor
        return pooled


@dataclass(frozen=True)
class Narrow(Op):
    """Moves the logit rows of its inputs to the front, in place. The output is empty.

    The calls after it run on those rows alone, as a step with the plan `StepPlan.narrowed`.
    """

    def output_width(self, *widths: int) -> int:
        return 0

    def reference(self, step: ReferenceStep, *inputs: Floats) -> Floats:
        raise NotImplementedError("The reference computes every row.")


@dataclass(frozen=True)
class HostCall(Op):
    """Pauses the step to run Python on the host, as an all-gather does. No model uses it."""

    name: str
    function: HostFunction
    width: int = 0  # of the output

    def output_width(self, *widths: int) -> int:
        return self.width

    @property
    def label(self) -> str:
        return self.name

    def reference(self, step: ReferenceStep, *inputs: Floats) -> Floats:
        out = np.empty((len(inputs[0] if inputs else step.plan.tokens), self.width), np.float32)
        self.function(step.plan, inputs, out)
        return out
