"""Prefill and decode beside llama.cpp: the same threads and bits a weight, in alternating runs."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from firstword.config import EngineOptions
from firstword.devices.cpu.isa import choose_isa
from firstword.insight.limits import Probe
from firstword.insight.speed import Stopwatch, Work
from firstword.service.model import open_model
from harness import (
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


ROWS = [
    *(
        Row(size, kind, work, target, own_q8)
        for size in ("360M", "1.7B")
        for kind, own_q8, targets in (
            ("Q4_0", False, (1.8, 1.35)),
            ("Q4_K_M", False, (1.4, 1.0)),
            ("Q8_0", False, (1.6, 1.2)),
            ("Q8_0", True, (1.3, 1.1)),
        )
        for work, target in zip((PREFILL, DECODE), targets, strict=True)
    ),
    Row("360M", "bf16", PREFILL, 1.4),
    Row("360M", "Q4_0", Work(True, 32, sequences=4), 2),
    Row("360M", "Q4_0", Work(True, 32, sequences=16), 2),
    Row("360M", "Q4_0", Work(True, 32, depth=4096), 3),
    Row("360M", "Q4_0", Work(False, 512, depth=4096), 2),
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


@contextmanager
def busy_process(wanted: bool) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", f"while {wanted}: pass"]) as process:
        try:
            if not wanted:
                process.wait()
            yield
        finally:
            process.kill()


def measure(setting: Setting, row: Row, probe: Probe) -> None:
    name = hub_id(row.size) if row.own_q8 else setting.gguf(row.size, row.kind)
    model, work = open_model(name, EngineOptions()), row.work
    stopwatch = Stopwatch(model)
    with busy_process(row.busy):
        bandwidths, ours, theirs = setting.take_turns(
            lambda: probe.bandwidth(rounds=2),
            lambda: work.tokens * work.sequences / stopwatch.time(work, 1).seconds,
            lambda: peer_speed(setting, row),
        )
    speed, peer, bandwidth = map(statistics.median, (ours, theirs, bandwidths))
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    share = speed * model.setup.step.matrix_bytes() / bandwidth
    print_row(
        *(row.name, f"{speed:.1f}", f"{peer:.1f}", f"**{speed / peer:.2f}**"),
        *(f"{ratios[0]:.2f}-{ratios[-1]:.2f}", row.target),
        f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s" if work == DECODE and not row.busy else "",
    )


def print_speed_header() -> None:
    print_header("Work", "firstword", "llama.cpp", "Ratio", "By round", "Target", "Bandwidth used")


def main() -> None:
    setting, isa = read_arguments(__doc__), choose_isa()
    probe = Probe(isa, THREADS)
    print(f"{THREADS} threads, {isa.name}; tokens/s, medians of {setting.rounds} rounds")
    print_speed_header()
    for row in ROWS:
        if setting.wants(row.name):
            measure(setting, row, probe)


if __name__ == "__main__":
    main()
