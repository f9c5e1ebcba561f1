"""Fits a graph to steps that hold whole texts, and after which nothing need be remembered."""

from collections.abc import Callable
from dataclasses import replace

from firstword.graph.graph import Call, Graph, GraphBuilder, rewritten
from firstword.graph.ops.attention import Attention, KVOp
from firstword.graph.ops.base import Value
from firstword.graph.ops.control import HostCall


def with_one_layer_of_kv(graph: Graph) -> Graph:
    """Lets all layers share one layer's KV, each overwriting that of the one before."""

    def emit(builder: GraphBuilder, call: Call, inputs: list[Value]) -> Value:
        op = call.op
        if isinstance(op, KVOp):
            op = replace(op, cache=replace(op.cache, layer=0))
        return builder.apply(op, *inputs)

    return rewritten(graph, emit)


def with_pauses(graph: Graph, meanwhile: Callable[[], None]) -> Graph:
    """Interrupts a step before and after each layer's attention, to call `meanwhile`."""
    pause = HostCall("other steps", lambda *_: meanwhile())

    def emit(builder: GraphBuilder, call: Call, inputs: list[Value]) -> Value:
        if not isinstance(call.op, Attention):
            return builder.apply(call.op, *inputs)
        builder.apply(pause)
        output = builder.apply(call.op, *inputs)
        builder.apply(pause)
        return output

    return rewritten(graph, emit)
