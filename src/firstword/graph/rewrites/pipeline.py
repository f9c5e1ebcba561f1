"""Pipeline parallelism: cuts a graph between layers, and passes on whatever is live at a cut."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from firstword.errors import OptionError
from firstword.graph.graph import Call, Graph
from firstword.graph.ops.base import CacheOp, Value
from firstword.graph.ops.control import HostCall, HostFunction


def choose_cuts(graph: Graph, stages: int) -> list[int]:
    """Gives the layers at which new stages start, so that stages hold about equal weights."""
    weights: Counter[int | None] = Counter()
    for call in graph.calls:
        weights[call.layer] += sum(matrix.rows * matrix.columns for matrix in call.matrices)
    users = defaultdict(list)
    for op, call in graph.calls_of(CacheOp):
        users[op.layer_cache].append(call.layer or 0)
    # Layers that share a cache must stay in one stage.
    barred = {layer for layers in users.values() for layer in range(layers[0] + 1, layers[-1] + 1)}
    possible = [layer for layer in range(1, graph.num_layers) if layer not in barred]
    if len(possible) < stages - 1:
        raise OptionError(
            f"This model's layers make at most {len(possible) + 1} stages, not {stages}. "
            "Lower --pipeline-parallel."
        )
    weight_before = {cut: sum(weights[layer] for layer in range(cut)) for cut in possible}
    cuts = []
    for stage in range(1, stages):
        later_cuts, ideal = stages - 1 - stage, weights.total() * stage / stages
        options = possible[: len(possible) - later_cuts]
        cuts.append(min((abs(weight_before[cut] - ideal), cut) for cut in options)[1])
        possible = [layer for layer in possible if layer > cuts[-1]]
    return cuts


def pipeline_stage(
    graph: Graph, cuts: Sequence[int], stage: int, *, receive: HostFunction, send: HostFunction
) -> Graph:
    """The calls of one stage, between those that receive its inputs and send its results on."""
    calls, layers = graph.calls, [call.layer for call in graph.calls]
    start, end = [0, *map(layers.index, cuts), len(calls)][stage : stage + 2]
    live = graph.live_before
    own = [
        *(Call(HostCall("receive", receive, x.width), (), x, None) for x in live(start)),
        *calls[start:end],
        *(Call(HostCall("send", send), (x,), Value(0), None) for x in live(end)),
    ]
    return Graph(own, graph.output if end == len(calls) else None)
