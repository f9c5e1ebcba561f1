"""Puts LoRA adapters into a model's graph, so that model files need know nothing of them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from firstword.graph.graph import Call, Graph, GraphBuilder
from firstword.graph.ops.adapters import Adapt, AdapterSlots
from firstword.graph.ops.base import Value
from firstword.graph.ops.products import Product, Scatter, SplitHeads

_Deferred = Callable[[], Value]


def with_adapters(graph: Graph, adapts: Mapping[Product, Adapt]) -> Graph:
    """Adds each `Adapt` where its product is first read, so that Q, K and V still share a stage."""
    builder = GraphBuilder()

    def adapted(op: Product, y: Value, x: Value, routes: Value | None = None) -> Value:
        if routes is None:
            return builder.apply(adapts[op], y, x)
        experts, adapt = len(op.matrices), replace(adapts[op], rows_per_input=y.fanout // x.fanout)
        by_token = builder.apply_once(AdapterSlots(experts), routes)
        slots = builder.apply_once(SplitHeads(experts), by_token, routes)
        rows = x if x.by_expert else builder.apply_once(Scatter(experts), x, routes)
        return builder.apply(adapt, y, rows, slots)

    def emit(call: Call, deferred: list[_Deferred]) -> _Deferred:
        inputs = [each() for each in deferred]
        output = builder.apply(call.op, *inputs)
        if isinstance(call.op, Product) and call.op in adapts:
            return functools.cache(functools.partial(adapted, call.op, output, *inputs))
        return lambda: output

    last = builder.replay(graph, emit)
    return Graph(builder.calls, last() if last else None)
