"""`firstword bench MODEL`."""

import json
from dataclasses import asdict, replace
from typing import Any

from firstword import hardware
from firstword.cli.terminal import notice, print_table
from firstword.config import EngineOptions
from firstword.devices.cpu.isa import choose_isa
from firstword.errors import OptionError
from firstword.hardware import format_bytes
from firstword.insight.limits import probe_device
from firstword.insight.speed import Stopwatch, Work
from firstword.progress import progress
from firstword.service.model import OpenModel, open_model
from firstword.step import BLOCK_TOKENS


def bench_model(
    name: str, options: EngineOptions, works: list[Work], repeats: int, profile: bool, as_json: bool
) -> None:
    model = open_model(name, options)
    setup, on_gpu = model.setup, options.gpu_index is not None
    works = [fitted for work in works if (fitted := _fitted(work, model))]
    if not works:
        raise OptionError("Nothing fits the context. Lower --prompt-tokens and --output-tokens.")
    stopwatch, timings = Stopwatch(model, on_gpu), []
    with progress("Timing", len(works)) as advance:
        for work in works:
            timings.append(stopwatch.time(work, repeats))
            advance()
    peak_bytes = hardware.peak_resident_bytes()
    del model, stopwatch  # the probe needs the room
    device_name, limits = probe_device(options, setup.threads, setup.step)
    if on_gpu and (ranks := options.tensor_parallel) > 1:  # only they share the work of a step
        device_name, limits = f"{ranks} x {device_name}", limits.times(ranks)

    rows = []
    for work, timing in zip(works, timings, strict=True):
        least_s, bound = limits.least_seconds(setup.step, work.size(setup.step_rows))
        tokens = work.tokens * work.sequences
        row = {"name": work.name, "tokens_per_s": tokens / timing.seconds, "bound": bound}
        row |= {"limit_tokens_per_s": tokens / least_s, "share_of_limit": least_s / timing.seconds}
        rows.append(
            row | ({"seconds_by_operation": timing.seconds_by_operation} if profile else {})
        )
    report = {
        "model": name,
        "weights": setup.weight_format,
        "kv_cache": options.kv_cache,
        "cpu": hardware.cpu_name(),
        **({"gpu": device_name} if on_gpu else {}),
        "isa": choose_isa().name,
        "threads": setup.threads,
        **asdict(limits),
        "weight_bytes": setup.weight_bytes,
        "kv_bytes": max(work.kv_tokens for work in works) * setup.kv_bytes_per_token,
        "peak_resident_bytes": peak_bytes,
        "results": rows,
    }
    if as_json:
        print(json.dumps(report))
    else:
        _print(report)


def _fitted(work: Work, model: OpenModel) -> Work | None:
    """Lowers the depth to what the context allows, or returns None if the work cannot fit."""
    room = model.setup.max_context - work.tokens
    work = replace(work, depth=min(work.depth, max(room, 0)))
    kv_blocks = work.kv_tokens // BLOCK_TOKENS
    if room < 0 or any(
        group.num_blocks < (work.sequences if group.kind == "state" else kv_blocks)
        for group in model.setup.groups
    ):
        notice(f"Skipping {work.name}: it does not fit the context or the KV pool.")
        return None
    return work


def _print(report: dict[str, Any]) -> None:
    device = report.get("gpu") or f"{report['cpu']}, {report['threads']} threads, {report['isa']}"
    print(
        f"{device}: {report['bandwidth_bytes_per_s'] / 1e9:.1f} GB/s; "
        f"{report['int8_multiply_adds_per_s'] / 1e9:.0f} G multiply-adds/s in int8, "
        f"{report['float_multiply_adds_per_s'] / 1e9:.0f} G in fp32\n"
    )
    table = [["", "tokens/s", "limit", "share", "set by"]]
    for row in report["results"]:
        speeds = f"{row['tokens_per_s']:.1f}", f"{row['limit_tokens_per_s']:.1f}"
        table.append([row["name"], *speeds, f"{row['share_of_limit']:.0%}", row["bound"]])
    print_table(table)
    sizes = [format_bytes(report[f"{part}_bytes"]) for part in ("peak_resident", "weight", "kv")]
    where = " on the host; on the GPU," if "gpu" in report else ", of which"
    print(f"\nPeak resident memory {sizes[0]}{where} weights {sizes[1]} and KV {sizes[2]}")
    for row in report["results"]:
        if spent := row.get("seconds_by_operation"):
            print()
            total, ranked = sum(spent.values()), sorted(spent.items(), key=lambda item: -item[1])
            lines = [[name, f"{s * 1000:.2f}", f"{s / total:.1%}"] for name, s in ranked]
            print_table([[row["name"], "ms", "share"], *lines])
