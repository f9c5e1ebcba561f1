"""The layers that families are put together from. Tensors are [tokens, width]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from firstword.graph.caches import KVCache
from firstword.graph.ops.base import Value
from firstword.graph.ops.routing import Routing
from firstword.graph.ops.rows import Activation, ClampedGLU, EmbedIndex
from firstword.graph.tracer import Ops, Rope
from firstword.graph.weights import Filter, Matrix, Vector


class Layer(Protocol):
    def __call__(self, ops: Ops, x: Value) -> Value: ...


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Vector | None = None

    @classmethod
    def named(
        cls, name: str, inputs: int, outputs: int, bias: bool = False, transposed: bool = False
    ) -> "Linear":
        weight = Matrix(f"{name}.weight", outputs, columns=inputs, transposed=transposed)
        return cls(weight, Vector(f"{name}.bias", outputs) if bias else None)

    def split(self, widths: Sequence[int]) -> list["Linear"]:
        biases = self.bias.split(widths) if self.bias else [None] * len(widths)
        return [Linear(*part) for part in zip(self.weight.split(widths), biases, strict=True)]

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class RMSNorm:
    weight: Vector | int  # or just the width, for a norm without weights
    epsilon: float

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.rms_norm(x, self.weight, self.epsilon)


@dataclass(frozen=True)
class Scale:
    gain: float | Vector

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.scale(x, self.gain)


@dataclass(frozen=True)
class Rotate:
    rope: Rope

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.rope(x, self.rope)


@dataclass(frozen=True, init=False)
class Chain:
    """One layer after another. None stands for a layer that this model lacks."""

    layers: Sequence[Layer]

    def __init__(self, *layers: Layer | None) -> None:
        object.__setattr__(self, "layers", tuple(filter(None, layers)))

    def __call__(self, ops: Ops, x: Value) -> Value:
        for layer in self.layers:
            x = layer(ops, x)
        return x


class Residual(Chain):
    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.add(x, super().__call__(ops, x))


@dataclass(frozen=True)
class Sum:
    first: Layer
    second: Layer

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.add(self.first(ops, x), self.second(ops, x))


@dataclass(frozen=True)
class LayerNorm:
    name: str
    width: int
    epsilon: float
    bias: bool = True

    def __call__(self, ops: Ops, x: Value) -> Value:
        weight, bias = (Vector(f"{self.name}.{part}", self.width) for part in ("weight", "bias"))
        return ops.layer_norm(x, weight, bias if self.bias else None, self.epsilon)


@dataclass(frozen=True)
class AddEmbedding:
    table: Matrix
    index: EmbedIndex

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.add(x, ops.embed(self.table, self.index))


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear | None  # None if an earlier layer fills the cache
    value: Linear | None  # None also if the keys' projection serves as values
    out: Linear
    cache: KVCache
    scale: float
    on_query: Layer = Chain()  # norms and RoPE
    on_key: Layer = Chain()
    on_value: Layer = Chain()
    soft_cap: float = 0
    sinks: Vector | None = None
    distance_biases: Filter | None = None

    def __call__(self, ops: Ops, x: Value) -> Value:
        return self.out(ops, self.attend(ops, x, self.query(ops, x)))

    def attend(self, ops: Ops, x: Value, q: Value) -> Value:
        scoring = self.scale, self.soft_cap, self.sinks, self.distance_biases
        if not self.key:
            return ops.attend(self.on_query(ops, q), self.cache, *scoring)
        k = self.key(ops, x)
        v = self.value(ops, x) if self.value else k
        q, k, v = self.on_query(ops, q), self.on_key(ops, k), self.on_value(ops, v)
        ops.store_kv(k, v, self.cache)
        return ops.attend(q, self.cache, *scoring)


@dataclass(frozen=True)
class MLP:
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Value) -> Value:
        return self.down(ops, ops.activate(self.activation, self.up(ops, x)))


@dataclass(frozen=True)
class GatedMLP:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Value) -> Value:
        return self.down(ops, ops.activate(self.activation, self.gate(ops, x), self.up(ops, x)))


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. `on_input` changes what the experts see, but not the router."""

    router: Layer
    routing: Routing
    gates: Sequence[Linear]  # empty if the MLPs are not gated
    ups: Sequence[Linear]
    downs: Sequence[Linear]
    activation: Activation | ClampedGLU
    on_input: Layer = Chain()

    def __call__(self, ops: Ops, x: Value) -> Value:
        routes = ops.route(self.router(ops, x), self.routing)

        def project(rows: Value, experts: Sequence[Linear]) -> Value:
            biases = [expert.bias for expert in experts if expert.bias]
            return ops.expert_linear(rows, [expert.weight for expert in experts], routes, biases)

        x = self.on_input(ops, x)
        # These have a row for each choice of each token.
        inputs = [project(x, experts) for experts in (self.gates, self.ups) if experts]
        if isinstance(self.activation, ClampedGLU):
            hidden = ops.apply(self.activation, *inputs)
        else:
            hidden = ops.activate(self.activation, *inputs)
        return ops.combine(project(hidden, self.downs), routes)
