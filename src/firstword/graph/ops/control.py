"""The operations that steer a step and compute nothing: choosing logit rows, and calling Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from firstword.arrays import Floats
from firstword.graph.ops.base import Op, ReferenceStep, Value
from firstword.step import StepPlan

# It gets the step's plan, the step's rows of the inputs, and the output to fill.
HostFunction = Callable[[StepPlan, Sequence[Floats], Floats], None]


@dataclass(frozen=True)
class Select(Op):
    """Keeps only the rows that need logits. Everything after it is the graph's head."""

    def output(self, *inputs: Value) -> Value:
        return Value(inputs[0].width, in_head=True)

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        return x[list(step.plan.logit_rows)]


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
