"""Checks on a real model that the grammar of tools changes no valid answer.

    python benchmarks/tool_calls.py MODEL [EVERY]

It takes every EVERY-th of the tests' tasks, with thinking off and on. The model must write Hermes's
dialect, as SmolLM3, Qwen3 and Granite 4 do.
"""

import sys
from pathlib import Path

from firstword import LLM
from harness import print_header, print_row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.tool_tasks import TASKS, run_tasks


def main(model: str, every: str = "1") -> bool:
    faults = []
    print_header("Effort", "Tasks", "Valid alone", "With calls", "Unchanged", "Served calls fit")
    with LLM(model, max_context=2048) as llm:
        for effort, max_tokens in ("none", 120), ("high", 320):
            outcomes = run_tasks(llm, TASKS[:: int(every)], max_tokens, reasoning_effort=effort)
            valid = [each for each in outcomes if each.free_calls is not None]
            counts = (
                len(outcomes),
                len(valid),
                sum(bool(each.free_calls) for each in valid),
                sum(each.is_unchanged for each in valid),
                sum(each.served_calls is not None for each in outcomes),
            )
            print_row(effort, *map(str, counts))
            faults += [each for each in valid if not each.is_unchanged]
            faults += [each for each in outcomes if each.served_calls is None]
    for each in faults:
        print(f"{each.request}\n  alone: {each.free_text!r}\n  served: {each.served.tool_calls}")
    return not faults


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
