"""What all devices do with stages: group calls into them, name them and place their values."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from firstword.graph.graph import Call, Graph
from firstword.graph.ops.base import Value
from firstword.graph.ops.control import Given, Select

Stage = list[Call]  # calls that a device runs together


def group_calls(graph: Graph, joins: Callable[[Stage, Call], bool]) -> list[Stage]:
    stages: list[Stage] = []
    for call in graph.calls:
        if stages and joins(stages[-1], call):
            stages[-1].append(call)
        else:
            stages.append([call])
    return stages


def place_values(
    stages: Sequence[Stage],
    output: Value | None,
    size_of: Callable[[Value, int], int],
    step_rows: int,
) -> tuple[dict[Value, int], int]:
    """Gives each value's offset in the scratch memory, and that memory's size.

    A value's place is reused, by one of the same size, from the stage after its last reader on.
    """
    last_use = {
        value: index
        for index, stage in enumerate(stages)
        for call in stage
        for value in (*call.inputs, call.output)
    }
    # The head's input is kept too, because the head may run again on other rows of it.
    kept = {output, *(stage[0].inputs[0] for stage in stages if isinstance(stage[0].op, Select))}
    # A step's own floats are written before its first stage, so they share their places with none.
    given = {stage[0].output for stage in stages if isinstance(stage[0].op, Given)}
    kept |= given
    dying = defaultdict(list)
    for value in (value for value in last_use if value not in kept):
        dying[last_use[value]].append(value)

    offsets: dict[Value, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    total = 0
    for index, stage in enumerate(stages):
        for call in stage:
            size = size_of(call.output, step_rows)
            if free[size] and call.output not in given:
                offsets[call.output] = free[size].pop()
            else:
                offsets[call.output] = total
                total += size
        for value in dying[index]:
            free[size_of(value, step_rows)].append(offsets[value])
    return offsets, total


def label_of(stage: Stage) -> str:
    """The stage's name in a profile."""
    return " + ".join(dict.fromkeys(call.label for call in stage))
