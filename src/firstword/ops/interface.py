"""The operations that a model may use, and the descriptions of what they work on.

A model holds descriptions only, so it can be built from a config alone. An `Ops` gives them
data, and knows the step's tokens, positions and block tables. Tensors are [rows, width].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid", "relu"]


@dataclass(frozen=True)
class Weight:
    """Rows first_row:first_row + rows of the checkpoint's tensor `name`."""

    name: str
    rows: int
    first_row: int = 0
    stored_rows: int | None = None

    def split(self, widths: Sequence[int]) -> list[Self]:
        """The parts of a tensor that fuses several, such as Q, K and V."""
        return [
            replace(self, rows=width, first_row=sum(widths[:index]), stored_rows=self.rows)
            for index, width in enumerate(widths)
        ]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.stored_rows or self.rows,)


@dataclass(frozen=True, kw_only=True)
class Vector(Weight):
    # What turns the stored numbers into those that operations take.
    adjust: Literal["plus_one", "negative_exp"] | None = None

    @property
    def size(self) -> int:
        return self.rows * math.prod(self.stored_shape[1:])


@dataclass(frozen=True, kw_only=True)
class Filter(Vector):
    """For each channel, a weight on its last few inputs, oldest first."""

    taps: int

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.rows, self.taps


@dataclass(frozen=True, kw_only=True)
class Matrix(Weight):
    """[outputs, inputs]"""

    columns: int
    transposed: bool = False  # in the checkpoint
    keep_floats: bool = False  # too small to be worth quantizing

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.stored_rows or self.rows, self.columns)


@dataclass(frozen=True)
class Cache:
    """The keys and values of one layer. Later layers may read them too."""

    layer: int
    kv_heads: int
    head_dim: int
    key_format: str = "f16"
    value_format: str = "f16"
    window: int = 0  # positions that a query sees, its own included; 0 for all


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A Gated DeltaNet layer, which keeps a state of a fixed size for each sequence."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # value heads cycle through the key heads, instead of sharing with neighbours
    filter: Filter
    rates: Vector  # log(decay) = rate * softplus(forgetting + bias)
    biases: Vector


@dataclass(frozen=True)
class Routing:
    """A token's experts are the likeliest under a softmax, which also gives their weights."""

    choices: int
    normalize: bool = True  # so that the chosen weights sum to 1
    gains: Vector | None = None  # on each expert's weight


@dataclass(frozen=True)
class Rope:
    """Radians a position for each pair of a head's coordinates, and a factor on the result."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    unturned: int = 0  # coordinates at the end of each head

    @property
    def head_dim(self) -> int:
        return 2 * len(self.frequencies) + self.unturned


@dataclass(frozen=True, eq=False)
class HeadMix:
    """((head - centre) * gain) @ matrix. Heads that share a KV head share its centre and gain."""

    centres: Floats  # [KV head, dimension]
    gains: Floats
    matrix: Floats

    def for_width(self, width: int) -> tuple[Floats, Floats]:
        """The centres and gains of a whole row."""
        sharing = width // self.gains.size
        centres, gains = (np.repeat(x, sharing, axis=0) for x in (self.centres, self.gains))
        return centres.ravel(), gains.ravel()


class Ops(Protocol[T]):
    def embed(self, table: Matrix, by_position: bool = False) -> T:
        """The table's row for each token, or for each position."""

    def linear(self, x: T, weight: Matrix, bias: Vector | None = None) -> T: ...

    def add(self, a: T, b: T) -> T: ...

    def scale(self, x: T, gain: float | Vector) -> T:
        """A vector here has one number."""

    def soft_cap(self, x: T, limit: float) -> T:
        """limit * tanh(x / limit)"""

    def columns(self, x: T, first: int, count: int, period: int) -> T:
        """Of every `period` columns, `count` from `first` on."""

    def rms_norm(self, x: T, weight: Vector | int, epsilon: float) -> T:
        """Of each head by itself. A head is as wide as `weight`, which may be just a width."""

    def layer_norm(self, x: T, weight: Vector, bias: Vector, epsilon: float) -> T: ...

    def activate(self, function: Activation, x: T, factor: T | None = None) -> T:
        """function(x), times `factor` if given. A single column gates the whole row."""

    def rope(self, x: T, rope: Rope) -> T:
        """Turns coordinates i and i + len(frequencies) of each head by the row's position."""

    def mix_heads(self, x: T, mix: HeadMix) -> T: ...

    def store_kv(self, keys: T, values: T, cache: Cache) -> None: ...

    def attend(self, queries: T, cache: Cache, scale: float) -> T:
        """Causal attention of each row over its sequence's stored keys and values."""

    def route(self, logits: T, routing: Routing) -> T:
        """Each token's choices: its experts' numbers, likeliest first, and then their weights."""

    def expert_linear(self, x: T, weights: Sequence[Matrix], routes: T) -> T:
        """Has a row for each choice of each token. `x` has those rows too, or the tokens'."""

    def combine(self, x: T, routes: T) -> T:
        """The weighted sum over each token's choices."""

    def delta_net(self, qkv: T, forgetting: T, writing: T, recurrence: Recurrence) -> T:
        """A causal convolution of queries, keys and values, and then the gated delta rule."""

    def logit_rows(self, x: T) -> T:
        """Keeps only the rows that need logits."""


Forward = Callable[[Ops[T]], T]
