"""Spells out how products get their inputs, which models leave implicit and kernels need."""

from collections.abc import Callable

from firstword.graph.graph import Call, Graph, GraphBuilder, rewritten
from firstword.graph.ops.base import Value
from firstword.graph.ops.products import ExpertLinear, Scatter
from firstword.graph.ops.rows import Quantize
from firstword.graph.weights import Matrix


def lowered(graph: Graph, is_quantized: Callable[[Matrix], bool]) -> Graph:
    """Quantizes the input of each quantized matrix, and scatters tokens' rows to their experts.

    Products that read the same input share that work.
    """

    def emit(builder: GraphBuilder, call: Call, inputs: list[Value]) -> Value:
        if call.matrices and is_quantized(call.matrices[0]):
            inputs[0] = builder.apply_once(Quantize(), inputs[0])
        if isinstance(call.op, ExpertLinear) and not inputs[0].by_expert:
            inputs[0] = builder.apply_once(Scatter(len(call.matrices)), *inputs)
        return builder.apply(call.op, *inputs)

    return rewritten(graph, emit)
