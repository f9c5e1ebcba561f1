"""Prefill and decode beside the faster peer: the same threads and file, in alternating runs."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from firstword.devices.cpu.isa import choose_isa
from firstword.insight.speed import Work
from harness import (
    FIRSTWORD,
    THREADS,
    Setting,
    hub_id,
    json_of,
    output_of,
    print_header,
    print_row,
    read_arguments,
)

PREFILL, DECODE = Work(False, 512), Work(True, 64)


@dataclass(frozen=True)
class Row:
    size: str
    kind: str
    work: Work
    target: float
    own_q8: bool = False  # we quantize the safetensors instead of reading the peer's file
    busy: bool = False

    @property
    def name(self) -> str:
        kind = "own q8 beside Q8_0" if self.own_q8 else self.kind
        return f"{self.size} {kind}: {self.work.name}" + (", beside a busy process" * self.busy)


TARGETS = {  # of prefill and decode
    "360M": {"Q4_0": (1.8, 1.6), "Q4_K_M": (1.4, 1.0), "Q8_0": (1.6, 1.2)},
    "1.7B": {"Q4_0": (1.9, 1.35), "Q4_K_M": (1.9, 1.7), "Q8_0": (1.3, 1.2)},
}
ROWS = [
    *(
        Row(size, kind, work, target)
        for size, kinds in TARGETS.items()
        for kind, targets in kinds.items()
        for work, target in zip((PREFILL, DECODE), targets, strict=True)
    ),
    *(Row(size, "Q8_0", PREFILL, 1.3, own_q8=True) for size in TARGETS),
    *(Row(size, "Q8_0", DECODE, 1.1, own_q8=True) for size in TARGETS),
    Row("1.7B", "Q4_K_M", Work(True, 32, sequences=4), 1.5),
    Row("360M", "bf16", PREFILL, 1.4),
    Row("360M", "Q4_0", Work(True, 32, sequences=4), 2),
    Row("360M", "Q4_0", Work(True, 32, sequences=16), 2),
    Row("360M", "Q4_0", Work(True, 32, depth=4096), 3),
    Row("360M", "Q4_0", Work(False, 4096), 2),
    Row("360M", "Q4_0", DECODE, 2, busy=True),
]


def peer_speed(setting: Setting, row: Row) -> float:
    model, work = setting.gguf(row.size, row.kind), row.work
    if work.sequences > 1:
        flags = "-npp", 1, "-ntg", work.tokens, "-npl", work.sequences, "--output-format", "jsonl"
        lines = output_of(setting.peer("llama-batched-bench", model, "-c", 4096, *flags))
        return float(json.loads(lines[lines.index("{") :].splitlines()[0])["speed_tg"])
    sizes = ("-p", 0, "-n", work.tokens) if work.decode else ("-p", work.tokens, "-n", 0)
    command = setting.peer("llama-bench", model, *sizes, "-d", work.depth, "-r", 1, "-o", "json")
    return float(json_of(command)[0]["avg_ts"])


def ik_speed(setting: Setting, row: Row) -> float:
    """ik_llama.cpp repacks the weights as it loads them. Its programs have older flags."""
    model, work = setting.gguf(row.size, row.kind), row.work
    peer = partial(replace(setting, llama_cpp=setting.ik).peer, model=model)
    if work.sequences > 1 or work.depth:
        sizes = "-npp", max(1, work.depth), "-ntg", work.tokens, "-npl", work.sequences
        command = [*peer("llama-batched-bench"), "-rtr", "-c", 4096 + work.depth, *sizes]
        with tempfile.TemporaryDirectory() as folder:  # it writes a log where it runs
            words = list(map(str, command))
            done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)
        table = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("|")]
        return float(table[-1].split("|")[8])
    sizes = ("-p", 0, "-n", work.tokens) if work.decode else ("-p", work.tokens, "-n", 0)
    printed = output_of([*peer("llama-bench"), *sizes, "-rtr", 1, "-r", 1, "-o", "json"])
    return float(re.findall(r'"avg_ts": ([\d.]+)', printed)[-1])


def own_result(model: str, work: Work) -> dict[str, Any]:
    """Runs `firstword bench`, which times a prompt, a decode, and then a decode at any depth."""
    prompt, output = (1, work.tokens) if work.decode else (work.tokens, 1)
    sizes = "--prompt-tokens", prompt, "--output-tokens", output, "--users", work.sequences
    flags = "--depth", work.depth, "--repeats", 1, "--json"
    results = json_of([*FIRSTWORD, "bench", model, *sizes, *flags])["results"]
    return results[-1 if work.decode else 0]


@contextmanager
def busy_process(wanted: bool) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", f"while {wanted}: pass"]) as process:
        try:
            if not wanted:
                process.wait()
            yield
        finally:
            process.kill()


def measure(setting: Setting, row: Row) -> None:
    model, shares = hub_id(row.size) if row.own_q8 else setting.gguf(row.size, row.kind), []

    def own_speed() -> float:
        result = own_result(model, row.work)
        shares.append(result["share_of_limit"])
        return result["tokens_per_s"]

    peers = [partial(peer, setting, row) for peer in (peer_speed, ik_speed)[: 1 + bool(setting.ik)]]
    with busy_process(row.busy):
        ours, *theirs = setting.take_turns(own_speed, *peers)
    speed, faster = statistics.median(ours), max(theirs, key=statistics.median)
    ratios = sorted(a / b for a, b in zip(ours, faster, strict=True))
    speeds = [f"{statistics.median(each):.1f}" for each in (ours, *theirs)]
    print_row(
        *(row.name, *[*speeds, ""][:3], f"**{speed / statistics.median(faster):.2f}**"),
        *(f"{ratios[0]:.2f}-{ratios[-1]:.2f}", row.target, f"{statistics.median(shares):.0%}"),
    )


def measure_all(setting: Setting, rows: Iterable[Row]) -> None:
    print(f"{THREADS} threads, {choose_isa().name}; tokens/s, medians of {setting.rounds} rounds")
    engines = "firstword", "llama.cpp", "ik_llama.cpp"
    print_header("Work", *engines, "Ratio", "By round", "Target", "Of the hardware's limit")
    for row in rows:
        if setting.wants(row.name):
            measure(setting, row)


if __name__ == "__main__":
    measure_all(read_arguments(__doc__), ROWS)
