"""A step's plan as bytes, for the channel to a rank."""

from array import array
from itertools import accumulate, chain, pairwise

from firstword.step import StepPlan


def pack_plan(plan: StepPlan) -> bytes:
    """The bytes are int32: how many lists there are, their lengths, and then their values."""
    lists = [plan.tokens, plan.positions, plan.row_offsets, plan.logit_rows, *chain(*plan.tables)]
    return array("i", chain([len(lists)], map(len, lists), *lists)).tobytes()


def read_plan(data: bytes) -> StepPlan:
    count, *numbers = array("i", data)
    edges = accumulate(numbers[:count], initial=count)
    tokens, positions, row_offsets, logit_rows, *tables = (numbers[a:b] for a, b in pairwise(edges))
    sequences = len(row_offsets) - 1
    return StepPlan(
        tokens=tokens,
        positions=positions,
        row_offsets=row_offsets,
        tables=[tables[first : first + sequences] for first in range(0, len(tables), sequences)],
        logit_rows=logit_rows,
    )
