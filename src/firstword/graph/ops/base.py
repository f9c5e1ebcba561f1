"""What every operation declares, and the tensors that pass between operations."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from firstword.arrays import Floats
from firstword.graph.caches import LayerCache, group_index
from firstword.graph.ops.split_rules import SplitRule, Whole
from firstword.graph.weights import Weight
from firstword.step import BlockTable, CacheGroup, StepPlan


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that a step will compute. By default it has one row for each token."""

    width: int
    in_head: bool = False  # it has rows only for the tokens that need logits
    by_expert: bool = False  # it has a row for each of a token's chosen experts
    fanout: int = 1  # the number of rows for each token
    quantized: bool = False  # it holds int8 groups for a quantized matrix, and not floats


@dataclass(frozen=True)
class ReferenceStep:
    """What an operation's NumPy reference may read and write, besides its inputs."""

    plan: StepPlan
    weights: Mapping[Weight, Floats]
    groups: Sequence[CacheGroup]
    blocks: dict[tuple[LayerCache, int], Floats]

    def sequences(self, cache: LayerCache) -> Iterator[tuple[range, BlockTable]]:
        """Yields each sequence's rows, and its block table for this cache."""
        rows = (range(*ends) for ends in pairwise(self.plan.row_offsets))
        return zip(rows, self.plan.tables[group_index(self.groups, cache)], strict=True)

    def states(self, cache: LayerCache) -> Iterator[tuple[range, Floats]]:
        """Yields each sequence's rows, and its recurrent state, which is to be updated in place."""
        for rows, (source, target) in self.sequences(cache):
            state = self.block(cache, target)
            state[:] = self.block(cache, source) if self.plan.positions[rows.start] else 0
            yield rows, state

    def block(self, cache: LayerCache, number: int) -> Floats:
        """One layer's part of a block, as a flat array that may be written to."""
        if (cache, number) not in self.blocks:
            self.blocks[cache, number] = np.zeros(cache.block_floats, np.float32)
        return self.blocks[cache, number]


class Op(ABC):
    """An operation is a frozen dataclass whose fields are its settings and its weights."""

    @abstractmethod
    def reference(self, step: ReferenceStep, *inputs: Any, **_: Any) -> Floats:
        """Computes the output in plain NumPy. Every device's kernels are tested against it."""

    def output_width(self, *widths: int) -> int:
        return widths[0]

    def output(self, *inputs: Value) -> Value:
        """By default the output has the rows of the first input."""
        width = self.output_width(*(value.width for value in inputs))
        return replace(inputs[0], width=width, quantized=False) if inputs else Value(width)

    @property
    def split_rule(self) -> SplitRule:
        return Whole()

    def for_columns(self, columns: range) -> Self:
        """Gives what a rank runs on its share. The split rule says whose columns these are."""
        return self

    @property
    def label(self) -> str:
        """The operation's name in a profile. It is for people: no pass may depend on it."""
        return re.sub(r"\B([A-Z][a-z])", r"_\1", type(self).__name__).lower()

    @property
    def weights(self) -> list[Weight]:
        """Every weight among the fields, in their order."""
        return list(_weights_in(self))


class RowOp(Op):
    """An operation whose output row depends only on the same row of its inputs.

    A device finds its kernel by the name of its class, and the kernel's arguments by the names of
    its attributes. So no device needs Python code for a new one.
    """


class CacheOp(Op):
    """An operation that reads or writes what a layer remembers between steps."""

    @property
    @abstractmethod
    def layer_cache(self) -> LayerCache: ...


def _weights_in(value: object) -> Iterator[Weight]:
    if isinstance(value, Weight):
        yield value
    elif is_dataclass(value):
        for field in vars(value).values():
            yield from _weights_in(field)
    elif isinstance(value, tuple) and value and isinstance(value[0], Weight):
        yield from value
