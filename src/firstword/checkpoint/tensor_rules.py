"""Rules by which a family turns a checkpoint's tensors into those that its layers name.

A rule is given each tensor in turn, and returns what takes its place. Nothing is read or copied.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError

_MOST_MATRICES = 4096  # in one stack


class Rule(Protocol):
    """A rule must be a dataclass, because its `repr` is part of the stamp of packed weights."""

    def __call__(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]: ...


@dataclass(frozen=True)
class Rename:
    pattern: str
    replacement: str

    def __call__(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        return {re.sub(self.pattern, self.replacement, name): tensor}


@dataclass(frozen=True)
class Flatten:
    """Makes a matrix of a tensor with more axes, and keeps the first axis or the last."""

    pattern: str
    keeps: Literal["rows", "columns"] = "rows"

    def __call__(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        shape = tensor.shape
        if len(shape) < 3 or not re.search(self.pattern, name):
            return {name: tensor}
        if self.keeps == "columns":
            return {name: tensor.tall}
        return {name: replace(tensor, shape=(shape[0], math.prod(shape[1:])))}


@dataclass(frozen=True)
class Unstack:
    """Gives each matrix or vector of a stack a name, with its number in place of {}."""

    pattern: str
    replacement: str
    # A matrix is transposed if it has this shape, unless a converter has done that already.
    transposed_shape: tuple[int, int] | None = None

    def __call__(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        renamed, count = re.subn(self.pattern, self.replacement, name)
        if not count:
            return {name: tensor}
        if len(tensor.shape) not in (2, 3) or 0 in tensor.shape or tensor.shape[0] > _MOST_MATRICES:
            raise misshapen(tensor)
        shape, parts = tensor.shape[1:], {}
        rows = shape[0] if len(shape) == 2 else 1
        for index in range(tensor.shape[0]):
            part = replace(tensor.part(index * rows, rows), shape=shape)
            if shape == self.transposed_shape and not tensor.converted:
                part = part.transposed()
            parts[renamed.replace("{}", str(index))] = part
        return parts


@dataclass(frozen=True)
class SplitRows:
    """Takes apart a projection, with its bias, that repeats a pattern of `period` rows.

    Each of `parts` lists some selections of the pattern's rows. The part has the first selection
    from every repeat, then the second from every repeat, and so on.
    """

    projection: str
    period: int
    parts: Mapping[str, Sequence[Sequence[int]]]

    def __call__(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        stem, _, kind = name.rpartition(".")
        if not stem.endswith(f".{self.projection}") or kind not in ("weight", "bias"):
            return {name: tensor}
        if len(tensor.shape) not in (1, 2) or tensor.shape[0] % self.period:
            raise misshapen(tensor)
        prefix = stem.removesuffix(self.projection)
        return {
            f"{prefix}{part}.{kind}": tensor.rows_at(self._rows(selections, tensor.shape[0]))
            for part, selections in self.parts.items()
        }

    def _rows(self, selections: Sequence[Sequence[int]], total: int) -> Sequence[int]:
        """Gives a range where it can, since a model with experts has thousands of parts."""
        starts = range(0, total, self.period)
        match selections:
            case [[row]]:
                return range(row, total, self.period)
            case [rows] if len(starts) == 1:
                return rows
        return [start + row for rows in selections for start in starts for row in rows]


def halves(projection: str, rows: int, first: str, second: str) -> SplitRows:
    """Makes the rule for a projection in which two parts take turns, with `rows` rows each."""
    return SplitRows(projection, 2 * rows, {first: [range(rows)], second: [range(rows, 2 * rows)]})


def misshapen(tensor: StoredTensor) -> ModelError:
    return ModelError(
        f"{tensor.where} has shape {list(tensor.shape)}, which does not fit the config. "
        "Check that they belong together."
    )
