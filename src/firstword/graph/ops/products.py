"""Matrix products, dense and by expert.

Between `Scatter` and `Combine`, a token has a row for each expert that it chose. A device may keep
those rows in any order; the reference keeps them by token and then by choice.

A product with a matrix for each attention head is that of experts which every token chooses in
their order. It lies between `SplitHeads` and `JoinHeads`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from firstword.arrays import Floats
from firstword.graph.ops.base import Op, ReferenceStep, Value
from firstword.graph.ops.split_rules import ByColumn, ByMatrixRow, SplitRule
from firstword.graph.weights import Matrix, Vector


class Product(Op):
    """An operation that multiplies its first input by one of `matrices`, which have one shape."""

    @property
    @abstractmethod
    def matrices(self) -> Sequence[Matrix]: ...

    def output_width(self, *widths: int) -> int:
        return self.matrices[0].rows

    @property
    def split_rule(self) -> SplitRule:
        return ByMatrixRow(worth_splitting=not self.matrices[0].keep_floats)

    @property
    def label(self) -> str:
        return self.matrices[0].name.removesuffix(".weight").rpartition(".")[2]


@dataclass(frozen=True)
class Linear(Product):
    weight: Matrix
    bias: Vector | None = None

    @property
    def matrices(self) -> Sequence[Matrix]:
        return (self.weight,)

    def for_columns(self, columns: range) -> Self:
        return replace(
            self, weight=self.weight.part(columns), bias=self.bias and self.bias.part(columns)
        )

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        y = x @ step.weights[self.weight].T
        return y + step.weights[self.bias] if self.bias else y


def _by_expert(width: int, routes: Value, quantized: bool = False) -> Value:
    return Value(width, by_expert=True, fanout=routes.width // 2, quantized=quantized)


@dataclass(frozen=True)
class ExpertLinear(Product):
    """Multiplies x by each token's chosen experts. x has a row for each token or each choice."""

    experts: tuple[Matrix, ...]
    biases: tuple[Vector, ...] = ()  # none, or one for each expert

    @property
    def matrices(self) -> Sequence[Matrix]:
        return self.experts

    def output(self, *inputs: Value) -> Value:
        return _by_expert(self.experts[0].rows, routes=inputs[1])

    def for_columns(self, columns: range) -> Self:
        experts = tuple(matrix.part(columns) for matrix in self.experts)
        return replace(self, experts=experts, biases=tuple(b.part(columns) for b in self.biases))

    @property
    def label(self) -> str:
        owners = "heads" if ".heads." in self.experts[0].name else "experts"
        return f"{owners}' {super().label}"

    def reference(self, step: ReferenceStep, x: Floats, routes: Floats) -> Floats:
        chosen = np.split(routes, 2, axis=1)[0].ravel().astype(int)
        x = np.repeat(x, len(chosen) // len(x), axis=0)
        out = np.empty((len(x), self.experts[0].rows), np.float32)
        for expert in set(chosen):
            out[chosen == expert] = x[chosen == expert] @ step.weights[self.experts[expert]].T
            if self.biases:
                out[chosen == expert] += step.weights[self.biases[expert]]
        return out


@dataclass(frozen=True)
class Scatter(Op):
    """Copies each token's row once for each expert that it chose."""

    num_experts: int

    def output(self, *inputs: Value) -> Value:
        x, routes = inputs
        return _by_expert(x.width, routes, x.quantized)

    def reference(self, step: ReferenceStep, x: Floats, routes: Floats) -> Floats:
        return np.repeat(x, routes.shape[1] // 2, axis=0)


@dataclass(frozen=True)
class Combine(Op):
    """Sums the rows of each token's experts, with the weights that the routes give them."""

    num_experts: int

    def output(self, *inputs: Value) -> Value:
        return Value(inputs[0].width)

    @property
    def split_rule(self) -> SplitRule:
        return ByColumn(inputs=1)

    def reference(self, step: ReferenceStep, x: Floats, routes: Floats) -> Floats:
        weights = np.split(routes, 2, axis=1)[1]
        total: Floats = np.einsum("tc,tcw->tw", weights, x.reshape(*weights.shape, -1))
        return total


@dataclass(frozen=True)
class SplitHeads(Op):
    """Gives each of a token's choices one head of its row."""

    num_experts: int = 0  # if the choices are made among more experts than there are heads

    def output(self, *inputs: Value) -> Value:
        x, routes = inputs
        return _by_expert(x.width // (routes.width // 2), routes)

    def reference(self, step: ReferenceStep, x: Floats, routes: Floats) -> Floats:
        return x.reshape(routes.size // 2, -1)


@dataclass(frozen=True)
class JoinHeads(Op):
    """Puts the rows of a token's choices side by side."""

    def output(self, *inputs: Value) -> Value:
        return Value(inputs[0].width * inputs[0].fanout)

    def reference(self, step: ReferenceStep, x: Floats, routes: Floats) -> Floats:
        return x.reshape(len(routes), -1)
