"""A step's plan and its results as they cross the channel: JSON and plain buffers, no pickles."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from firstword.step import Draw, GivenRows, LogitEdits, Sample, StepPlan


def pack_plan(plan: StepPlan) -> bytes:
    """Packs all but the arrays as int32: the number of lists, their lengths, and their values."""
    lists = [plan.tokens, plan.positions, plan.row_offsets, plan.logit_rows]
    lists += plan.adapters, plan.rows_ahead, *chain(*plan.tables)
    return array("i", chain([len(lists)], map(len, lists), *lists)).tobytes()


def read_plan(data: bytes, draws: Sequence[Draw], given: Sequence[GivenRows] = ()) -> StepPlan:
    count, *numbers = array("i", data)
    edges = accumulate(numbers[:count], initial=count)
    lists = (numbers[first:end] for first, end in pairwise(edges))
    tokens, positions, row_offsets, logit_rows, adapters, rows_ahead, *tables = lists
    sequences = len(row_offsets) - 1
    return StepPlan(
        tokens=tokens,
        positions=positions,
        row_offsets=row_offsets,
        tables=[tables[first : first + sequences] for first in range(0, len(tables), sequences)],
        logit_rows=logit_rows,
        draws=draws,
        adapters=adapters or (),
        given=given,
        rows_ahead=rows_ahead or (),
    )


def pack_given(given: Sequence[GivenRows]) -> tuple[list[Any], list[bytes]]:
    fields = [[name, first_row, len(values)] for name, first_row, values in given]
    return fields, [rows.values.tobytes() for rows in given]


def read_given(fields: list[Any], buffers: Sequence[bytes]) -> list[GivenRows]:
    return [
        GivenRows(name, first_row, np.frombuffer(data, np.float32).reshape(rows, -1))
        for (name, first_row, rows), data in zip(fields, buffers, strict=True)
    ]


def pack_draws(draws: Sequence[Draw]) -> tuple[list[Any], list[bytes]]:
    """Gives the draws as JSON, in which each array is replaced by its type and its buffer's index.

    An array that several draws share, such as a request's biases, is sent once.
    """
    buffers: list[bytes] = []
    indexes: dict[int, int] = {}

    def packed(field: object) -> object:
        if not isinstance(field, np.ndarray):
            return field
        if id(field) not in indexes:
            indexes[id(field)] = len(buffers)
            buffers.append(field.tobytes())
        return field.dtype.str, indexes[id(field)]

    return [[*draw[:-1], draw.edits and list(map(packed, draw.edits))] for draw in draws], buffers


def read_draws(fields: list[Any], buffers: Sequence[bytes]) -> list[Draw]:
    def unpacked(field: Any) -> Any:
        return np.frombuffer(buffers[field[1]], field[0]) if isinstance(field, list) else field

    return [
        Draw(*settings)._replace(edits=edits and LogitEdits(*map(unpacked, edits)))
        for *settings, edits in fields
    ]


def read_samples(fields: list[Any]) -> list[Sample]:
    return [Sample(token, logprob, list(map(tuple, top))) for token, logprob, top in fields]
