"""Runs a model's forward pass once without data, to record its graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from firstword.graph.caches import KVCache, Recurrence
from firstword.graph.graph import Graph, GraphBuilder
from firstword.graph.ops import rows
from firstword.graph.ops.attention import Attention, StoreKV
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Columns, Constant
from firstword.graph.ops.control import Given, Select
from firstword.graph.ops.delta_net import DeltaNet
from firstword.graph.ops.products import Combine, ExpertLinear, JoinHeads, Linear, SplitHeads
from firstword.graph.ops.routing import Routing
from firstword.graph.weights import Filter, Matrix, Vector
from firstword.step import ROPE_AXES, ROPE_SHIFTS

T = TypeVar("T")


@dataclass(frozen=True)
class Rope:
    """A RoPE: each pair's frequency in radians per position, and a gain on the rotated result."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    unrotated: int = 0  # the coordinates at the end of each head that RoPE leaves alone
    axes: tuple[int, ...] | None = None  # In M-RoPE, each pair follows one axis of the position.

    @property
    def head_dim(self) -> int:
        return 2 * len(self.frequencies) + self.unrotated


class Ops(GraphBuilder):
    """What a model's `forward` is given. `apply` takes any operation; the rest is shorthand."""

    def __init__(self) -> None:
        super().__init__()
        self._num_experts: dict[Value, int] = {}  # for each output of `route`
        self.bidirectional = False  # If set, all attention looks both ways, even a decoder's.

    def layers(self, blocks: Iterable[T]) -> Iterator[T]:
        """Yields each transformer layer, and gives the calls made meanwhile that layer's number."""
        for number, block in enumerate(blocks):
            self.layer = number
            yield block
        self.layer = None

    def embed(self, table: Matrix, index: rows.EmbedIndex = "token") -> Value:
        return self.apply(rows.Embed(table, index))

    def given(self, name: str, width: int) -> Value:
        return self.apply_once(Given(name, width))

    def linear(self, x: Value, weight: Matrix, bias: Vector | None = None) -> Value:
        return self.apply(Linear(weight, bias), x)

    def add(self, a: Value, b: Value) -> Value:
        return self.apply(rows.Add(), a, b)

    def scale(self, x: Value, gain: float | Vector) -> Value:
        return self.apply(rows.Scale(gain), x)

    def columns(self, x: Value, first: int, count: int, period: int) -> Value:
        return self.apply(Columns(first, count, period), x)

    def rms_norm(self, x: Value, weight: Vector | int, epsilon: float) -> Value:
        """Normalizes runs of columns as long as `weight`. An int is a norm without weights."""
        if isinstance(weight, int):
            return self.apply(rows.Norm(head_dim=weight, epsilon=epsilon), x)
        return self.apply(rows.Norm(head_dim=weight.rows, epsilon=epsilon, weight=weight), x)

    def layer_norm(self, x: Value, weight: Vector, bias: Vector | None, epsilon: float) -> Value:
        norm = rows.Norm(head_dim=x.width, epsilon=epsilon, weight=weight, bias=bias, centre=True)
        return self.apply(norm, x)

    def activate(self, function: rows.Activation, x: Value, factor: Value | None = None) -> Value:
        return self.apply(rows.Activate(function), *([x, factor] if factor else [x]))

    def multiply(self, a: Value, b: Value) -> Value:
        """Multiplies elementwise. If `a` has one column, that multiplies the whole row of `b`."""
        return self.activate("identity", a, b)

    def rope(self, x: Value, rope: Rope) -> Value:
        # All layers share one step's angles. A table for every position could take 100 MB.
        shifts = [self.given(ROPE_SHIFTS, ROPE_AXES)] if rope.axes else []
        angles = self.apply_once(rows.Angles(rope.frequencies, rope.gain, rope.axes), *shifts)
        return self.apply(rows.Rotate(len(rope.frequencies), rope.head_dim), x, angles)

    def store_kv(self, keys: Value, values: Value, cache: KVCache) -> None:
        self.apply(StoreKV(self._directed(cache)), keys, values)

    def attend(
        self,
        queries: Value,
        cache: KVCache,
        scale: float,
        soft_cap: float = 0,
        sinks: Vector | None = None,
        distance_biases: Filter | None = None,
    ) -> Value:
        return self.apply(
            Attention(self._directed(cache), scale, soft_cap, sinks, distance_biases), queries
        )

    def _directed(self, cache: KVCache) -> KVCache:
        return replace(cache, bidirectional=True) if self.bidirectional else cache

    def route(self, logits: Value, routing: Routing) -> Value:
        routes = self.apply(routing, logits)
        self._num_experts[routes] = logits.width
        return routes

    def expert_linear(
        self, x: Value, weights: Sequence[Matrix], routes: Value, biases: Sequence[Vector] = ()
    ) -> Value:
        return self.apply(ExpertLinear(tuple(weights), tuple(biases)), x, routes)

    def head_linear(self, x: Value, weights: Sequence[Matrix]) -> Value:
        """Multiplies each head of x by a matrix of its own."""
        # The heads run as experts that every token chooses, each with a weight of 1.
        routes = self.apply_once(Constant((*range(len(weights)), *[1] * len(weights))))
        heads = self.expert_linear(self.apply(SplitHeads(), x, routes), weights, routes)
        return self.apply(JoinHeads(), heads, routes)

    def combine(self, x: Value, routes: Value) -> Value:
        return self.apply(Combine(self._num_experts[routes]), x, routes)

    def delta_net(
        self, qkv: Value, forgetting: Value, writing: Value, recurrence: Recurrence
    ) -> Value:
        return self.apply(DeltaNet(recurrence), qkv, forgetting, writing)

    def logit_rows(self, x: Value) -> Value:
        return self.apply(Select(), x)


def trace(forward: Callable[[Ops], Value]) -> Graph:
    ops = Ops()
    output = forward(ops)
    return Graph(ops.calls, output)
