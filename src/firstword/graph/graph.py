"""A forward pass as a flat list of calls, and the builder that tracing and rewriting share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from firstword.graph.caches import KVCache, LayerCache
from firstword.graph.ops.base import CacheOp, Op, Value
from firstword.graph.ops.products import Product
from firstword.graph.weights import Matrix, Vector, Weight

T = TypeVar("T")
AnyOp = TypeVar("AnyOp", bound=Op)


@dataclass(frozen=True, eq=False)
class Call:
    op: Op
    inputs: tuple[Value, ...]
    output: Value
    layer: int | None  # None before the first transformer layer and after the last

    @property
    def matrices(self) -> Sequence[Matrix]:
        """The matrices that the call multiplies by: none, one, or one for each expert."""
        return self.op.matrices if isinstance(self.op, Product) else ()

    @property
    def label(self) -> str:
        return "logits" if self.matrices and self.output.in_head else self.op.label


@dataclass(frozen=True, eq=False)
class Graph:
    """A forward pass as calls that run in order. Weights and caches are listed by first use."""

    calls: Sequence[Call]
    output: Value | None  # None in a pipeline stage that only sends its results on

    def calls_of(self, kind: type[AnyOp]) -> Iterator[tuple[AnyOp, Call]]:
        return ((call.op, call) for call in self.calls if isinstance(call.op, kind))

    def live_before(self, index: int) -> list[Value]:
        """The outputs of the calls before this index that a call from there on reads."""
        needed = {value for call in self.calls[index:] for value in call.inputs}
        return [call.output for call in self.calls[:index] if call.output in needed]

    @cached_property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for call in self.calls for weight in call.op.weights))

    @cached_property
    def caches(self) -> list[LayerCache]:
        return list(dict.fromkeys(op.layer_cache for op, _ in self.calls_of(CacheOp)))

    @property
    def matrices(self) -> list[Matrix]:
        return [weight for weight in self.weights if isinstance(weight, Matrix)]

    @property
    def vectors(self) -> list[Vector]:
        return [weight for weight in self.weights if isinstance(weight, Vector)]

    @property
    def parameters(self) -> int:
        return sum(matrix.rows * matrix.columns for matrix in self.matrices)

    @property
    def image_rows(self) -> int:
        """The most rows of an image that see each other, and so must share a step."""
        return max((c.image_rows for c in self.caches if isinstance(c, KVCache)), default=0)

    @property
    def num_layers(self) -> int:
        return len({call.layer for call in self.calls} - {None})


class GraphBuilder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.layer: int | None = None  # new calls belong to it
        self._shared: dict[tuple[Op, tuple[Value, ...]], Value] = {}

    def apply(self, op: Op, *inputs: Value) -> Value:
        self.calls.append(Call(op, inputs, op.output(*inputs), self.layer))
        return self.calls[-1].output

    def apply_once(self, op: Op, *inputs: Value) -> Value:
        """Like `apply`, but reuses the output if an equal call was made this way before."""
        if (op, inputs) not in self._shared:
            self._shared[op, inputs] = self.apply(op, *inputs)
        return self._shared[op, inputs]

    def replay(self, graph: Graph, emit: Callable[[Call, list[T]], T]) -> T | None:
        """Calls `emit` for each call of the graph, with what it returned for that call's inputs.

        Whatever `emit` applies belongs to the call's layer. Returns its result for the output.
        """
        results: dict[Value, T] = {}
        for call in graph.calls:
            self.layer = call.layer
            results[call.output] = emit(call, [results[value] for value in call.inputs])
        return results[graph.output] if graph.output else None


def rewritten(graph: Graph, emit: Callable[[GraphBuilder, Call, list[Value]], Value]) -> Graph:
    """A new graph in which each call is replaced by those that `emit` applies."""
    builder = GraphBuilder()
    output = builder.replay(graph, lambda call, inputs: emit(builder, call, inputs))
    return Graph(builder.calls, output)
