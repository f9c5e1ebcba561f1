"""The row operations that do arithmetic. csrc/kernels/row_ops.h has a struct for each."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from firstword.arrays import Floats
from firstword.graph.ops.base import ReferenceStep, RowOp, Value
from firstword.graph.ops.split_rules import ByColumn, ByHead, SplitRule
from firstword.graph.weights import Matrix, Vector

Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid", "relu", "relu2", "identity"]
EmbedIndex = Literal["token", "position", "token_type"]


def sigmoid(x: Floats) -> Floats:
    gate: Floats = (1 + np.tanh(x / 2)) / 2
    return gate


@dataclass(frozen=True)
class Embed(RowOp):
    """Looks up the table's row for each token, by its id, its position or its type."""

    table: Matrix
    index: EmbedIndex = "token"

    def output_width(self, *widths: int) -> int:
        return self.table.columns

    def reference(self, step: ReferenceStep) -> Floats:
        plan = step.plan
        types = plan.token_types or [0] * len(plan.tokens)
        indices = {"token": plan.tokens, "position": plan.positions, "token_type": types}
        return step.weights[self.table][list(indices[self.index])]


@dataclass(frozen=True)
class Add(RowOp):
    def reference(self, step: ReferenceStep, a: Floats, b: Floats) -> Floats:
        return a + b


@dataclass(frozen=True)
class Scale(RowOp):
    gain: float | Vector  # a vector here holds one number

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        if isinstance(self.gain, Vector):
            return x * step.weights[self.gain]
        return x * np.float32(self.gain)


@dataclass(frozen=True)
class SoftCap(RowOp):
    limit: float

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        capped: Floats = np.tanh(x / self.limit) * self.limit
        return capped


@dataclass(frozen=True)
class Clamp(RowOp):
    low: float | Vector  # a vector here holds one number
    high: float | Vector

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        low, high = (step.weights[b] if isinstance(b, Vector) else b for b in (self.low, self.high))
        clamped: Floats = np.clip(x, low, high)
        return clamped


@dataclass(frozen=True, kw_only=True)
class Norm(RowOp):
    """Normalizes each run of `head_dim` columns by itself: RMSNorm, or LayerNorm with `centre`."""

    head_dim: int
    epsilon: float
    weight: Vector | None = None
    bias: Vector | None = None
    centre: bool = False

    @property
    def split_rule(self) -> SplitRule:
        return ByHead(self.head_dim, self.head_dim)

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        heads = x.reshape(-1, self.head_dim)
        if self.centre:
            heads = heads - heads.mean(axis=1, keepdims=True)
        heads = heads / np.sqrt(np.mean(heads * heads, axis=1, keepdims=True) + self.epsilon)
        if self.weight:
            heads = heads * step.weights[self.weight]
        if self.bias:
            heads = heads + step.weights[self.bias]
        return np.reshape(heads, x.shape)


@dataclass(frozen=True)
class Activate(RowOp):
    """Computes function(x), times a second input if given. An x of one column gates a whole row."""

    function: Activation

    def output_width(self, *widths: int) -> int:
        return widths[-1]

    @property
    def split_rule(self) -> SplitRule:
        return ByColumn(inputs=2)

    @property
    def label(self) -> str:
        return "multiply" if self.function == "identity" else self.function

    def reference(self, step: ReferenceStep, x: Floats, factor: Floats | None = None) -> Floats:
        match self.function:
            case "silu" | "sigmoid":
                gate = sigmoid(x)
            case "gelu_tanh":
                gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
            case "gelu":
                gate = (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))) / 2
            case "relu":
                gate = (x > 0).astype(np.float32)
            case "relu2":
                gate = np.maximum(x, 0)
            case "identity":
                gate = np.ones_like(x)
        y = gate if self.function == "sigmoid" else x * gate
        return y if factor is None else y * factor


@dataclass(frozen=True)
class ClampedGLU(RowOp):
    """gpt-oss's SwiGLU, which bounds both inputs, sharpens the sigmoid and adds 1 to `up`."""

    alpha: float
    limit: float

    @property
    def split_rule(self) -> SplitRule:
        return ByColumn(inputs=2)

    @property
    def label(self) -> str:
        return "swiglu"

    def reference(self, step: ReferenceStep, gate: Floats, up: Floats) -> Floats:
        gate = np.minimum(gate, self.limit)
        y: Floats = (np.clip(up, -self.limit, self.limit) + 1) * gate * sigmoid(gate * self.alpha)
        return y


@dataclass(frozen=True)
class PositionGain(RowOp):
    """Gives one column: 1 + strength * log(1 + position // period)."""

    strength: float
    period: int

    def output_width(self, *widths: int) -> int:
        return 1

    def reference(self, step: ReferenceStep) -> Floats:
        periods = np.array(step.plan.positions)[:, None] // self.period
        return np.array(1 + self.strength * np.log1p(periods), np.float32)


@dataclass(frozen=True)
class Angles(RowOp):
    """Gives RoPE's cosines and then its sines for each row's position, times `gain`.

    In an image a row has a place on several axes. An input then has a column for each axis, with
    the distance from the row's position to that place, and `axes` says which each pair follows.
    """

    frequencies: tuple[float, ...]
    gain: float
    axes: tuple[int, ...] | None = None

    @property
    def pairs(self) -> int:
        return len(self.frequencies)

    def output_width(self, *widths: int) -> int:
        return 2 * self.pairs

    @property
    def label(self) -> str:
        return "rope"

    def reference(self, step: ReferenceStep, shifts: Floats | None = None) -> Floats:
        positions = np.array(step.plan.positions, np.float32)[:, None]
        places = positions if shifts is None else positions + shifts[:, list(self.axes or ())]
        angles = places * np.array(self.frequencies, np.float32)
        turns: Floats = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(self.gain)
        return turns


@dataclass(frozen=True)
class Rotate(RowOp):
    """Applies RoPE: turns the coordinates i and i + pairs of each head by the given angles."""

    pairs: int
    head_dim: int

    @property
    def split_rule(self) -> SplitRule:
        return ByHead(self.head_dim, self.head_dim)

    @property
    def label(self) -> str:
        return "rope"

    def reference(self, step: ReferenceStep, x: Floats, angles: Floats) -> Floats:
        cos, sin = np.split(angles[:, None], 2, axis=2)
        heads = x.reshape(len(x), -1, self.head_dim)
        first, second, rest = np.split(heads, [self.pairs, 2 * self.pairs], axis=2)
        turned = [first * cos - second * sin, second * cos + first * sin]
        return np.concatenate([*turned, rest], axis=2).reshape(x.shape)


@dataclass(frozen=True, eq=False)
class MixHeads(RowOp):
    """Computes ((head - centre) * gain) @ matrix for each head of a row."""

    centres: Floats  # one for each column of the input
    gains: Floats
    matrix: Floats

    @property
    def from_dim(self) -> int:
        return len(self.matrix)

    @property
    def to_dim(self) -> int:
        return len(self.matrix.T)

    def output_width(self, *widths: int) -> int:
        return widths[0] // self.from_dim * self.to_dim

    @property
    def split_rule(self) -> SplitRule:
        return ByHead(self.from_dim, self.to_dim)

    def for_columns(self, columns: range) -> Self:
        own = slice(columns.start, columns.stop)
        return replace(self, centres=self.centres[own], gains=self.gains[own])

    @property
    def label(self) -> str:
        return "rotate"

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        heads = ((x - self.centres) * self.gains).reshape(len(x), -1, self.from_dim)
        return (heads @ self.matrix).reshape(len(x), -1)


@dataclass(frozen=True)
class Quantize(RowOp):
    """Rounds activations to int8 for quantized matrices. The reference leaves them exact."""

    def output(self, *inputs: Value) -> Value:
        return replace(inputs[0], quantized=True)

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        return x
