"""Keeps the buffers of a graph's float inputs, such as an image's vectors. Most rows are zero."""

from collections.abc import Callable

from firstword.arrays import Floats
from firstword.graph.graph import Graph
from firstword.graph.ops.base import Value
from firstword.graph.ops.control import Given
from firstword.step import StepPlan


class GivenBuffers:
    """`floats` gives a value's buffer in the host's memory, which must start out as zeros."""

    def __init__(self, graph: Graph, floats: Callable[[Value], Floats]) -> None:
        self._buffers = [
            (op, call.output, floats(call.output)) for op, call in graph.calls_of(Given)
        ]
        self._used_rows: dict[Value, int] = {}  # of the buffers that are not all zeros

    def fill(self, plan: StepPlan) -> dict[Value, int]:
        """Writes a step's inputs. Returns each buffer that changed, with how many rows did."""
        if not (plan.given or self._used_rows):
            return {}
        changed, rows = dict(self._used_rows), len(plan.tokens)
        for op, value, buffer in self._buffers:
            buffer[: self._used_rows.get(value, 0)] = 0
            self._used_rows[value] = max(rows, changed.get(value, 0))  # in case filling fails
            if op.fill(plan, buffer[:rows]):
                changed[value], self._used_rows[value] = self._used_rows[value], rows
            else:
                del self._used_rows[value]
        return changed
