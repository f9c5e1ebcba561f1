"""Runs a forward pass once without data, to record its kernel calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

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
    Rope,
    Vector,
    Weight,
)

Kind = Literal["row", "matmul", "attention", "select"]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that a step will compute."""

    width: int
    in_head: bool
    quantized: bool = False


class Binder(Protocol):
    """Gives descriptions their memory while calls are written into a program."""

    @property
    def program(self) -> _native.Program: ...
    def floats(self, value: Value) -> Floats: ...
    def groups(self, value: Value) -> Bytes: ...
    def matrix(self, matrix: Matrix) -> _native.Matrix: ...
    def vector(self, vector: Vector) -> Floats: ...
    def pages(self, cache: Cache) -> _native.Pages: ...


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    kind: Kind
    inputs: tuple[Value, ...]
    output: Value
    emit: Callable[[Binder, Value], None]
    matrix: Matrix | None = None  # of a product
    cache: Cache | None = None


@dataclass
class Trace:
    """The last call's output is the logits. The dicts serve as ordered sets."""

    calls: list[Call] = field(default_factory=list)
    weights: dict[Weight, None] = field(default_factory=dict)
    caches: dict[Cache, None] = field(default_factory=dict)

    @property
    def matrices(self) -> list[Matrix]:
        return [weight for weight in self.weights if isinstance(weight, Matrix)]

    @property
    def vectors(self) -> list[Vector]:
        return [weight for weight in self.weights if isinstance(weight, Vector)]


def trace(
    forward: Forward[Value], is_quantized: Callable[[Matrix], bool] = lambda _: False
) -> Trace:
    tracer = _Tracer(is_quantized)
    forward(tracer)
    return tracer.trace


class _Tracer:
    def __init__(self, is_quantized: Callable[[Matrix], bool]) -> None:
        self.trace = Trace()
        self._is_quantized = is_quantized
        self._quantized: dict[Value, Value] = {}
        self._angles: dict[Rope, Value] = {}

    def _record(
        self,
        name: str,
        inputs: tuple[Value, ...],
        width: int,
        emit: Callable[[Binder, Value], None],
        kind: Kind = "row",
        matrix: Matrix | None = None,
        cache: Cache | None = None,
    ) -> Value:
        in_head = kind == "select" or any(value.in_head for value in inputs)
        output = Value(width, in_head, quantized=name == "quantize")
        self.trace.calls.append(Call(name, kind, inputs, output, emit, matrix, cache))
        return output

    def _uses(self, *weights: Weight | None) -> None:
        self.trace.weights.update(dict.fromkeys(filter(None, weights)))

    def embed(self, table: Matrix, by_position: bool = False) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.embed(to.matrix(table), by_position, to.floats(out))

        self._uses(table)
        return self._record("embed", (), table.columns, emit)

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
            if source.quantized:
                to.program.matmul_groups(to.groups(source), *rest)
            else:
                to.program.matmul_floats(to.floats(source), *rest)

        self._uses(weight, bias)
        name = "logits" if x.in_head else weight.name.removesuffix(".weight").rpartition(".")[2]
        return self._record(name, (source,), weight.rows, emit, "matmul", weight)

    def add(self, a: Value, b: Value) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.add(to.floats(a), to.floats(b), to.floats(out))

        return self._record("add", (a, b), a.width, emit)

    def rms_norm(self, x: Value, weight: Vector, epsilon: float) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.norm(to.floats(x), to.vector(weight), None, epsilon, False, to.floats(out))

        self._uses(weight)
        return self._record("norm", (x,), x.width, emit)

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, epsilon: float) -> Value:
        def emit(to: Binder, out: Value) -> None:
            affine = to.vector(weight), to.vector(bias)
            to.program.norm(to.floats(x), *affine, epsilon, True, to.floats(out))

        self._uses(weight, bias)
        return self._record("norm", (x,), x.width, emit)

    def activate(self, function: Activation, x: Value, factor: Value | None = None) -> Value:
        def emit(to: Binder, out: Value) -> None:
            times = to.floats(factor) if factor else None
            to.program.activate(_native.Activation[function], to.floats(x), times, to.floats(out))

        return self._record(function, (x, factor) if factor else (x,), x.width, emit)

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
            to.program.rotate(to.floats(x), to.floats(angles), to.floats(out))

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
        self._record("store_kv", (keys, values), 0, emit, cache=cache)

    def attend(self, queries: Value, cache: Cache, scale: float) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.attend(to.floats(queries), to.pages(cache), scale, to.floats(out))

        return self._record("attention", (queries,), queries.width, emit, "attention", cache=cache)

    def logit_rows(self, x: Value) -> Value:
        def emit(to: Binder, out: Value) -> None:
            to.program.select(to.floats(x), to.floats(out))

        return self._record("select", (x,), x.width, emit, "select")
