"""The layers that families are put together from. Tensors are [tokens, width]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from firstword.checkpoint.matching import Naming
from firstword.ops.interface import Activation, Cache, Matrix, Ops, Rope, T, Vector

MAX_LAYERS = 1024


class Layer(Protocol):
    def __call__(self, ops: Ops[T], x: T) -> T: ...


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

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class RMSNorm:
    name: str
    width: int
    epsilon: float

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.rms_norm(x, Vector(f"{self.name}.weight", self.width), self.epsilon)


@dataclass(frozen=True)
class LayerNorm:
    name: str
    width: int
    epsilon: float

    def __call__(self, ops: Ops[T], x: T) -> T:
        weight, bias = (Vector(f"{self.name}.{part}", self.width) for part in ("weight", "bias"))
        return ops.layer_norm(x, weight, bias, self.epsilon)


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    cache: Cache
    scale: float
    rope: Rope | None = None

    def __call__(self, ops: Ops[T], x: T) -> T:
        q, k, v = self.query(ops, x), self.key(ops, x), self.value(ops, x)
        if self.rope:
            q, k = ops.rope(q, self.rope), ops.rope(k, self.rope)
        ops.store_kv(k, v, self.cache)
        return self.out(ops, ops.attend(q, self.cache, self.scale))


@dataclass(frozen=True)
class MLP:
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops[T], x: T) -> T:
        return self.down(ops, ops.activate(self.activation, self.up(ops, x)))


@dataclass(frozen=True)
class GatedMLP:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops[T], x: T) -> T:
        return self.down(ops, ops.activate(self.activation, self.gate(ops, x), self.up(ops, x)))


@dataclass(frozen=True)
class Block:
    attention_norm: Layer
    attention: Layer
    mlp_norm: Layer
    mlp: Layer

    def __call__(self, ops: Ops[T], x: T) -> T:
        x = ops.add(x, self.attention(ops, self.attention_norm(ops, x)))
        return ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A whole model."""

    embedding: Matrix
    position_embedding: Matrix | None = None
    blocks: Sequence[Layer]
    final_norm: Layer
    tied: bool
    max_context: int
    optional_prefix: str
    unused_tensors: str

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def head(self) -> Matrix:
        own = Matrix("lm_head.weight", self.vocab_size, columns=self.embedding.columns)
        return self.embedding if self.tied else own

    @property
    def naming(self) -> Naming:
        aliases = {self.embedding.name: "lm_head.weight"} if self.tied else {}
        return Naming(self.optional_prefix, aliases, self.unused_tensors)

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        if self.position_embedding:
            x = ops.add(x, ops.embed(self.position_embedding, by_position=True))
        for block in self.blocks:
            x = block(ops, x)
        return ops.linear(self.final_norm(ops, ops.logit_rows(x)), self.head)
