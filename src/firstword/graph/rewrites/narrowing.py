"""Spares a prompt's rows the calls whose results nobody would read."""

from firstword.graph.graph import Call, Graph
from firstword.graph.ops.attention import Attention
from firstword.graph.ops.base import CacheOp, Value
from firstword.graph.ops.control import Given, HostCall, Narrow, Select


def narrowed(graph: Graph) -> Graph:
    """Drops the rows that need no logits, once the last cache has been written.

    That saves most of the last layer, and all the layers that only read the KV of earlier ones.
    """
    cut = first_narrow_call(graph)
    if cut is None:
        return graph
    calls = graph.calls
    narrow = Call(Narrow(), tuple(graph.live_before(cut)), Value(0), calls[cut].layer)
    return Graph([*calls[:cut], narrow, *calls[cut:]], graph.output)


def first_narrow_call(graph: Graph) -> int | None:
    """Finds the index from which the calls before the head need only the logit rows."""
    calls = graph.calls
    head = next((index for index, call in enumerate(calls) if isinstance(call.op, Select)), None)
    if head is None or type(calls[head].op) is not Select:  # pooling reads other rows too
        return None
    start = max((index + 1 for index in range(head) if _needs_every_row(calls[index])), default=0)
    for cut in range(start, head):
        # Rows that are sorted by expert cannot be picked out by their token.
        if not any(value.by_expert for value in graph.live_before(cut)):
            return cut
    return None


def _needs_every_row(call: Call) -> bool:
    match call.op:
        case Attention(cache=cache):
            return cache.bidirectional
        case HostCall(width=width):
            return width == 0  # with no output, it is there for what it does with the rows
    return isinstance(call.op, CacheOp | Given)
