"""Puts LoRA adapters into a model's graph, so that model files need know nothing of them."""

import functools
from collections.abc import Callable, Mapping

from firstword.graph.graph import Call, Graph, GraphBuilder
from firstword.graph.ops.adapters import Adapt
from firstword.graph.ops.base import Value
from firstword.graph.ops.products import Linear

_Deferred = Callable[[], Value]


def with_adapters(graph: Graph, adapts: Mapping[Linear, Adapt]) -> Graph:
    """Adds each `Adapt` where its product is first read, so that Q, K and V still share a stage."""
    builder = GraphBuilder()

    def emit(call: Call, deferred: list[_Deferred]) -> _Deferred:
        inputs = [each() for each in deferred]
        output = builder.apply(call.op, *inputs)
        if isinstance(call.op, Linear) and call.op in adapts:
            return functools.cache(
                functools.partial(builder.apply, adapts[call.op], output, *inputs)
            )
        return lambda: output

    last = builder.replay(graph, emit)
    return Graph(builder.calls, last() if last else None)
