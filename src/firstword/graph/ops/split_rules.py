"""The ways in which tensor parallelism may split an operation. rewrites/sharding.py applies them.

None of them splits a sum, so the output of the ranks is bit-identical to that of one process.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Whole:
    """Every rank gathers the inputs and computes all of the output."""


@dataclass(frozen=True)
class ByColumn:
    """An output column depends only on the same column of the first `inputs` inputs.

    Any further input is needed whole, and so is an input of one column that gates a whole row.
    `Op.for_columns` is given the rank's columns of the output.
    """

    inputs: int


@dataclass(frozen=True)
class ByHead:
    """Each run of `in_dim` columns of the first input makes a run of `out_dim` output columns.

    `Op.for_columns` is given the rank's columns of that input.
    """

    in_dim: int
    out_dim: int


@dataclass(frozen=True)
class ByMatrixRow:
    """Each output column is a row of a matrix, and needs all of the inputs.

    `Op.for_columns` is given the rank's columns of the output.
    """

    worth_splitting: bool


@dataclass(frozen=True)
class ByKVHead:
    """Each rank keeps some of a cache's KV heads, and the query heads that attend to them.

    `Op.for_columns` is given the rank's columns of the queries.
    """


SplitRule = Whole | ByColumn | ByHead | ByMatrixRow | ByKVHead
