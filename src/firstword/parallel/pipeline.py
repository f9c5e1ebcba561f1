"""Pipeline parallelism: cuts a trace between layers, and passes on whatever is live at a cut."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from firstword.errors import OptionError
from firstword.ops.interface import Floats
from firstword.ops.tracer import Call, Value, host_call


def choose_cuts(calls: Sequence[Call], stages: int) -> list[int]:
    """Stages of about equal weight. A cut is given as the number of `add` calls before it.

    That number means the same in every rank's trace, whatever tensor parallelism has made of it.
    """
    last_use = {call.cache: index for index, call in enumerate(calls)}
    weights = list(accumulate(sum(m.rows * m.columns for m in call.matrices) for call in calls))
    places: dict[int, int] = {}  # the weight before each possible cut
    adds = after_add = cached_until = layers = 0
    for index, call in enumerate(calls):
        if call.name == "add":
            adds, after_add = adds + 1, index
        elif call.kind in ("attention", "recurrence"):
            if layers and cached_until < after_add:  # layers that share KV stay together
                places[adds] = weights[after_add]
            layers += 1
            cached_until = max(cached_until, last_use[call.cache] if call.cache else 0)
    if len(places) < stages - 1:
        raise OptionError(
            f"This model's layers make at most {len(places) + 1} stages, not {stages}. "
            "Lower --pipeline-parallel."
        )
    cuts, left = [], list(places)
    for stage in range(1, stages):
        options, ideal = left[: len(left) - (stages - 1 - stage)], weights[-1] * stage / stages
        cuts.append(min((abs(places[cut] - ideal), cut) for cut in options)[1])
        left = left[left.index(cuts[-1]) + 1 :]
    return cuts


def stage_calls(
    calls: Sequence[Call],
    cuts: Sequence[int],
    stage: int,
    receive: Callable[[Floats], None],
    send: Callable[[Floats], None],
) -> list[Call]:
    ends = [index + 1 for index, call in enumerate(calls) if call.name == "add"]
    start, end = [0, *(ends[cut - 1] for cut in cuts), len(calls)][stage : stage + 2]

    def live(at: int) -> list[Value]:
        needed = {value for call in calls[at:] for value in call.inputs}
        return [call.output for call in calls[:at] if call.output in needed]

    return [
        *(host_call("receive", (), value, lambda _, out: receive(out)) for value in live(start)),
        *calls[start:end],
        *(host_call("send", (v,), Value(0, False), lambda x, _: send(x[0])) for v in live(end)),
    ]
