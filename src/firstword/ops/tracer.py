"""Runs a forward pass once without data, to record its kernel calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from firstword.ops import _native
from firstword.ops.interface import (
    Activation,
    Bytes,
    Cache,
    Floats,
    Forward,
    HeadMix,
    Matrix,
    Recurrence,
    Rope,
    Routing,
    Vector,
    Weight,
)

Kind = Literal[
    "row",
    "matmul",
    "store",
    "attention",
    "select",
    "scatter",
    "experts",
    "combine",
    "recurrence",
    "host",
]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that a step will compute."""

    width: int
    in_head: bool
    quantized: bool = False
    fanout: int = 1  # rows for each token: among the experts, one for each choice


# Python that runs between native calls, on the step's rows of its inputs and of its output.
Host = Callable[[Sequence[Floats], Floats], None]


class Binder(Protocol):
    """Gives descriptions their memory while calls are written into a program."""

    @property
    def program(self) -> _native.Program: ...
    def floats(self, value: Value) -> Floats: ...
    def groups(self, value: Value) -> Bytes: ...
    def matrix(self, matrix: Matrix) -> _native.Matrix: ...
    def vector(self, vector: Vector) -> Floats: ...
    def pages(self, cache: Cache) -> _native.Pages: ...
    def states(self, recurrence: Recurrence) -> Floats: ...


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    kind: Kind
    inputs: tuple[Value, ...]
    output: Value
    emit: Callable[[Binder, Value], None]
    matrices: Sequence[Matrix] = ()  # of a product: one, or one for each expert
    cache: Cache | None = None
    table: Matrix | None = None  # of an embedding
    recurrence: Recurrence | None = None
    scale: float = 1  # on attention's scores
    host: Host | None = None

    @property
    def fanout(self) -> int:
        """That of the stage which runs it."""
        return self.output.fanout if self.kind == "row" else 1


def host_call(name: str, inputs: tuple[Value, ...], output: Value, host: Host) -> Call:
    return Call(name, "host", inputs, output, lambda to, _: to.program.pause(), host=host)


@dataclass
class Trace:
    """The last call's output is the logits. The dicts serve as ordered sets."""

    calls: list[Call] = field(default_factory=list)
    weights: dict[Weight, None] = field(default_factory=dict)
    caches: dict[Cache, None] = field(default_factory=dict)
    recurrences: dict[Recurrence, None] = field(default_factory=dict)

    @classmethod
    def of(cls, calls: list[Call]) -> "Trace":
        """What a part of a trace remembers between steps."""
        caches = dict.fromkeys(call.cache for call in calls if call.cache)
        return cls(calls, {}, caches, dict.fromkeys(c.recurrence for c in calls if c.recurrence))

    @property
    def matrices(self) -> list[Matrix]:
        return [weight for weight in self.weights if isinstance(weight, Matrix)]

    @property
    def parameters(self) -> int:
        return sum(matrix.rows * matrix.columns for matrix in self.matrices)

    @property
    def vectors(self) -> list[Vector]:
        return [weight for weight in self.weights if isinstance(weight, Vector)]


def trace(
    forward: Forward[Value], is_quantized: Callable[[Matrix], bool] = lambda _: False
) -> Trace:
    tracer = Tracer(is_quantized)
    forward(tracer)
    return tracer.trace


def _operand(to: Binder, x: Value) -> Floats | Bytes:
    return to.groups(x) if x.quantized else to.floats(x)


def _short_name(weight: Matrix) -> str:
    return weight.name.removesuffix(".weight").rpartition(".")[2]


class Tracer:
    def __init__(self, is_quantized: Callable[[Matrix], bool] = lambda _: False) -> None:
        self.trace = Trace()
        self._is_quantized = is_quantized
        self._quantized: dict[Value, Value] = {}
        self._angles: dict[Rope, Value] = {}
        self._scattered: dict[tuple[Value, Value], Value] = {}
        self._by_expert: set[Value] = set()  # values whose rows are sorted by expert
        self._experts: dict[Value, int] = {}  # by routes

    def _record(
        self,
        name: str,
        inputs: tuple[Value, ...],
        width: int,
        emit: Callable[[Binder, Value], None],
        kind: Kind = "row",
        matrices: Sequence[Matrix] = (),
        cache: Cache | None = None,
        fanout: int | None = None,
        **more: Any,
    ) -> Value:
        in_head = kind == "select" or any(value.in_head for value in inputs)
        quantized = name == "quantize" or (kind == "scatter" and inputs[0].quantized)
        output = Value(width, in_head, quantized, fanout or (inputs[0].fanout if inputs else 1))
        if kind == "experts" or (kind in ("row", "host") and self._by_expert.intersection(inputs)):
            self._by_expert.add(output)
        self.trace.calls.append(Call(name, kind, inputs, output, emit, matrices, cache, **more))
        return output

    def _uses(self, *weights: Weight | None) -> None:
        self.trace.weights.update(dict.fromkeys(filter(None, weights)))

    def embed(self, table: Matrix, by_position: bool = False) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.embed(to.matrix(table), by_position, to.floats(out))

        self._uses(table)
        return self._record("embed", (), table.columns, emit, table=table)

    def _quantize(self, x: Value) -> Value:
        """Once for all the matrices that read x."""

        def emit(to: Binder, out: Value) -> None:
            to.program.quantize(to.floats(x), to.groups(out))

        if x not in self._quantized:
            self._quantized[x] = self._record("quantize", (x,), x.width, emit)
        return self._quantized[x]

    def linear(self, x: Value, weight: Matrix, bias: Vector | None = None) -> Value:
        source = self._quantize(x) if self._is_quantized(weight) else x

        def emit(to: Binder, out: Value) -> None:
            rest = to.matrix(weight), to.vector(bias) if bias else None, to.floats(out)
            to.program.matmul(_operand(to, source), *rest)

        self._uses(weight, bias)
        name = "logits" if x.in_head else _short_name(weight)
        return self._record(name, (source,), weight.rows, emit, "matmul", [weight])

    def add(self, a: Value, b: Value) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.add(to.floats(a), to.floats(b), to.floats(out))

        return self._record("add", (a, b), a.width, emit)

    def scale(self, x: Value, gain: float | Vector) -> Value:
        def emit(to: Binder, out: Value) -> None:
            number = to.vector(gain).item() if isinstance(gain, Vector) else gain
            to.program.scale(to.floats(x), number, to.floats(out))

        self._uses(gain if isinstance(gain, Vector) else None)
        return self._record("scale", (x,), x.width, emit)

    def soft_cap(self, x: Value, limit: float) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.soft_cap(to.floats(x), limit, to.floats(out))

        return self._record("soft_cap", (x,), x.width, emit)

    def columns(self, x: Value, first: int, count: int, period: int) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.columns(to.floats(x), first, count, period, to.floats(out))

        return self._record("columns", (x,), x.width // period * count, emit)

    def rms_norm(self, x: Value, weight: Vector | int, epsilon: float) -> Value:
        def emit(to: Binder, out: Value) -> None:
            head_dim = weight if isinstance(weight, int) else weight.rows
            gains = None if isinstance(weight, int) else to.vector(weight)
            to.program.norm(to.floats(x), head_dim, gains, None, epsilon, False, to.floats(out))

        self._uses(None if isinstance(weight, int) else weight)
        return self._record("norm", (x,), x.width, emit)

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, epsilon: float) -> Value:
        def emit(to: Binder, out: Value) -> None:
            affine = to.vector(weight), to.vector(bias)
            to.program.norm(to.floats(x), x.width, *affine, epsilon, True, to.floats(out))

        self._uses(weight, bias)
        return self._record("norm", (x,), x.width, emit)

    def activate(self, function: Activation, x: Value, factor: Value | None = None) -> Value:
        def emit(to: Binder, out: Value) -> None:
            times = to.floats(factor) if factor else None
            to.program.activate(_native.Activation[function], to.floats(x), times, to.floats(out))

        return self._record(function, (x, factor) if factor else (x,), (factor or x).width, emit)

    def _angles_of(self, rope: Rope) -> Value:
        """Once a step for all layers. A table for every position could take 100 MB."""

        def emit(to: Binder, out: Value) -> None:
            to.program.angles(np.array(rope.frequencies, np.float32), rope.gain, to.floats(out))

        if rope not in self._angles:
            self._angles[rope] = self._record("rope", (), 2 * len(rope.frequencies), emit)
        return self._angles[rope]

    def rope(self, x: Value, rope: Rope) -> Value:
        angles = self._angles_of(rope)

        def emit(to: Binder, out: Value) -> None:
            to.program.rotate(to.floats(x), to.floats(angles), rope.head_dim, to.floats(out))

        return self._record("rope", (x, angles), x.width, emit)

    def mix_heads(self, x: Value, mix: HeadMix) -> Value:
        from_dim, to_dim = mix.matrix.shape

        def emit(to: Binder, out: Value) -> None:
            matrix = np.zeros((from_dim, to_dim + -to_dim % _native.GROUP), np.float32)
            matrix[:, :to_dim] = mix.matrix
            to.program.mix_heads(to.floats(x), *mix.for_width(x.width), matrix, to.floats(out))

        return self._record("rotate", (x,), x.width // from_dim * to_dim, emit)

    def store_kv(self, keys: Value, values: Value, cache: Cache) -> None:
        def emit(to: Binder, _: Value) -> None:
            to.program.store_kv(to.floats(keys), to.floats(values), to.pages(cache))

        self.trace.caches[cache] = None
        self._record("store_kv", (keys, values), 0, emit, "store", cache=cache)

    def attend(self, queries: Value, cache: Cache, scale: float) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.attend(to.floats(queries), to.pages(cache), scale, to.floats(out))

        return self._record(
            "attention", (queries,), queries.width, emit, "attention", cache=cache, scale=scale
        )

    def route(self, logits: Value, routing: Routing) -> Value:
        def emit(to: Binder, out: Value) -> None:
            gains = to.vector(routing.gains) if routing.gains else None
            to.program.route(to.floats(logits), routing.normalize, gains, to.floats(out))

        self._uses(routing.gains)
        routes = self._record("route", (logits,), 2 * routing.choices, emit)
        self._experts[routes] = logits.width
        return routes

    def _scatter(self, x: Value, routes: Value) -> Value:
        """Copies a token's row to each of its experts, once for all the matrices that read it."""

        def emit(to: Binder, out: Value) -> None:
            experts = self._experts[routes]
            to.program.scatter(to.groups(x), to.floats(routes), experts, to.groups(out))

        if (x, routes) not in self._scattered:
            self._scattered[x, routes] = self._record(
                "scatter", (x, routes), x.width, emit, "scatter", fanout=routes.width // 2
            )
        return self._scattered[x, routes]

    def expert_linear(self, x: Value, weights: Sequence[Matrix], routes: Value) -> Value:
        source = self._quantize(x) if self._is_quantized(weights[0]) else x
        if x not in self._by_expert:
            source = self._scatter(source, routes)

        def emit(to: Binder, out: Value) -> None:
            matrices = [to.matrix(weight) for weight in weights]
            to.program.experts(_operand(to, source), matrices, to.floats(routes), to.floats(out))

        self._uses(*weights)
        name = f"experts' {_short_name(weights[0])}"
        return self._record(name, (source, routes), weights[0].rows, emit, "experts", weights)

    def combine(self, x: Value, routes: Value) -> Value:
        def emit(to: Binder, out: Value) -> None:
            experts = self._experts[routes]
            to.program.combine(to.floats(x), to.floats(routes), experts, to.floats(out))

        return self._record("combine", (x, routes), x.width, emit, "combine", fanout=1)

    def delta_net(
        self, qkv: Value, forgetting: Value, writing: Value, recurrence: Recurrence
    ) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.delta_net(
                to.floats(qkv),
                to.floats(forgetting),
                to.floats(writing),
                np.ascontiguousarray(to.vector(recurrence.filter).T),
                to.vector(recurrence.rates),
                to.vector(recurrence.biases),
                recurrence.key_heads,
                recurrence.tiled,
                to.states(recurrence),
                to.floats(out),
            )

        self._uses(recurrence.filter, recurrence.rates, recurrence.biases)
        self.trace.recurrences[recurrence] = None
        width = recurrence.value_heads * recurrence.value_dim
        inputs = qkv, forgetting, writing
        return self._record("delta_net", inputs, width, emit, "recurrence", recurrence=recurrence)

    def host(self, name: str, inputs: tuple[Value, ...], width: int, host: Host) -> Value:
        """For whoever wraps a model. It is no part of `Ops`."""
        return self._record(
            name, inputs, width, lambda to, _: to.program.pause(), "host", host=host
        )

    def logit_rows(self, x: Value) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.select(to.floats(x), to.floats(out))

        return self._record("select", (x,), x.width, emit, "select")
