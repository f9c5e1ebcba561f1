"""What the engine costs beside its kernels: Python, memory, start-up, scheduling and sampling."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from firstword import LLM, SamplingParams
from firstword.config import EngineOptions
from firstword.devices.cpu.isa import choose_isa
from firstword.devices.cpu.stages import STEP_ROWS
from firstword.insight.speed import Stopwatch, Work
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Sequence
from firstword.service.model import open_model
from firstword.step import CacheGroup, Draw
from harness import FIRSTWORD, Setting, hub_id, output_of, print_header, print_row, read_arguments

MEMORY_SCRIPT = """
import sys
from firstword import LLM, SamplingParams, hardware
llm = LLM(sys.argv[1], cache_dir=sys.argv[2])
length = int(sys.argv[3])
llm.generate([1000 + i for i in range(length)], SamplingParams(max_tokens=32, ignore_eos=True))
setup = llm._service.setup
kv_bytes = (length + 32) * setup.kv_bytes_per_token
print(hardware.peak_resident_bytes() - setup.weight_bytes - kv_bytes)
"""
TRANSFORMERS_SCRIPT = """
import os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
output = AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(**inputs, max_new_tokens=1)
print(tokenizer.decode(output[0, -1]), flush=True)
"""


def seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def python_share(setting: Setting) -> None:
    params = SamplingParams(max_tokens=256, ignore_eos=True, top_p=0.9, seed=1)
    with LLM(hub_id("360M"), draft="off") as llm:
        runner = llm._service._router.engine.runner

        def share() -> float:
            before = sum(stage.seconds for stage in runner.profile())
            total = seconds(lambda: list(llm.stream("Once", params)))
            return 1 - (sum(stage.seconds for stage in runner.profile()) - before) / total

        [outside] = setting.medians(share)
    print_row(
        "Time outside the step's stages, 360M `q8` streamed with top-p", f"{outside:.1%}", "5%"
    )


def serial_share(setting: Setting) -> None:
    with LLM(hub_id("1.7B"), draft="off") as llm:
        runner = llm._service._router.engine.runner
        params = SamplingParams(max_tokens=64, ignore_eos=True)
        llm.generate("Once", params)
        before = runner.profile()
        total = seconds(lambda: llm.generate("Once", params))
        after = runner.profile()
    shared = sum(b.seconds - a.seconds for a, b in zip(before, after, strict=True) if b.tiles > 1)
    print_row("Serial work in a 1.7B `q8` decode step", f"{1 - shared / total:.1%}", "1.5%")


def crowd_share(setting: Setting) -> None:
    """Everything that one thread does alone counts as serial: Python, and stages of one tile."""
    from families import save_random  # it imports torch

    folder = setting.ggufs / "Qwen3-0.6B"
    if not folder.exists():
        save_random(folder.name, folder)
    with LLM(folder, max_context=4096) as llm:
        service, runner = llm._service, llm._service._router.engine.runner
        params = SamplingParams(max_tokens=32, ignore_eos=True, temperature=1, top_p=0.9)

        def run() -> tuple[float, float, float]:
            requests = service.prepare([[1000 + user] for user in range(32)], params)
            before, steps = runner.profile(), service.stats().totals["steps"]
            total = seconds(lambda: list(service.submit(requests, streamed=True)))
            spent = [
                (b, b.seconds - a.seconds) for a, b in zip(before, runner.profile(), strict=True)
            ]
            threaded = sum(each for stage, each in spent if stage.tiles > 1)
            sampling = sum(each for stage, each in spent if stage.label == "sampling")
            return (
                1 - threaded / total,
                sampling / total,
                total / (service.stats().totals["steps"] - steps),
            )

        run()
        rounds = [run() for _ in range(setting.rounds)]
    serial, sampling, step_s = map(statistics.median, zip(*rounds, strict=True))
    name = "a step of 32 streams with top-p, Qwen3-0.6B's shape"
    print_row(
        f"Work outside the threaded stages of {name}",
        f"{serial:.1%} of {step_s * 1000:.0f} ms",
        "3%",
    )
    print_row("The sampling stage of that step", f"{sampling:.1%}", "")


def memory(setting: Setting) -> None:
    for size, lengths in (("360M", (512, 2048, 8000)), ("1.7B", (512,))):
        with tempfile.TemporaryDirectory() as cache:  # so the first run also packs
            command = [sys.executable, "-c", MEMORY_SCRIPT, hub_id(size), cache]
            extra = [f"{json.loads(output_of([*command, n])) / 1e6:.0f}" for n in lengths]
        name = f"Peak resident memory beyond weights and KV, {size} `q8`, prompts of "
        print_row(name + ", ".join(map(str, lengths)), ", ".join(extra) + " MB", "250 MB")


def first_word(setting: Setting) -> None:
    def wait_s(command: list[str]) -> float:
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            if not (process.stdout and process.stdout.read(1)):
                sys.exit(f"No answer from {command}")
            elapsed_s = time.perf_counter() - began
            process.kill()
        return elapsed_s

    question = [hub_id("360M"), "What is gravity?"]
    commands = (
        [*FIRSTWORD, "run", *question],
        [sys.executable, "-c", TRANSFORMERS_SCRIPT, *question],
    )
    runs = [partial(wait_s, command) for command in commands]
    for run in runs:
        run()  # packs, and warms the file cache
    ours, theirs = setting.medians(*runs)
    figure = f"{ours / theirs:.2f} ({ours:.2f} s, {theirs:.2f} s)"
    print_row("Command to first word over a transformers script's, 360M", figure, "0.2")


def scheduling(setting: Setting) -> None:
    def microseconds_each(count: int) -> float:
        scheduler = Scheduler([CacheGroup("full", num_blocks=100_000)], step_rows=STEP_ROWS)
        for index in range(count):
            scheduler.add(Sequence([index] * 128))

        def step() -> None:
            batch = scheduler.schedule()
            batch.plan(scheduler.caches)
            scheduler.cost.observe(batch.size, 0.01 + batch.size.rows * 1e-4)
            for chunk in batch.chunks:
                scheduler.record(chunk)
                if chunk.reaches_end:
                    chunk.sequence.tokens.append(0)

        while scheduler.waiting or scheduler.running[-1].num_pending_tokens > 1:
            step()
        return statistics.median(seconds(step) for _ in range(100)) / count * 1e6

    times = setting.medians(*(partial(microseconds_each, count) for count in (25, 100, 250)))
    figure = ", ".join(f"{each:.1f}" for each in times) + " µs"
    print_row("Scheduling time a request and step, with 25, 100 and 250 running", figure, "flat")


def sampling(setting: Setting) -> None:
    isa, times = choose_isa(), []
    for spread in (3, 0.1):
        logits = np.random.default_rng(0).normal(0, spread, 250_000).astype(np.float32)
        draws = (
            partial(isa.sample, logits, Draw(temperature=1, top_p=0.9, key=key))
            for key in range(1000)
        )
        times.append(f"{statistics.mean(map(seconds, draws)) * 1000:.2f}")
    print_row("Top-p from 250,000 logits, peaked and flat", ", ".join(times) + " ms", "1 ms")


def compressed_decode(setting: Setting) -> None:
    work = Work(True, 16, depth=4096)
    formats = ("f16", "q8", "turbo4")
    watches = [Stopwatch(open_model(hub_id("1.7B"), EngineOptions(kv_cache=f))) for f in formats]
    speeds = setting.medians(*(lambda w=w: 16 / w.time(work, 1).seconds for w in watches))
    figure = ", ".join(f"{speed:.1f}" for speed in speeds) + " tokens/s"
    print_row(
        "1.7B `q8` decode at depth 4,096 with `f16`, `q8`, `turbo4` KV", figure, "above `f16`"
    )


def main() -> None:
    setting = read_arguments(__doc__)
    print_header("Cost", "Measured", "Limit")
    for part in (
        python_share,
        serial_share,
        crowd_share,
        memory,
        first_word,
        scheduling,
        sampling,
        compressed_decode,
    ):
        if setting.wants(part.__name__):
            part(setting)


if __name__ == "__main__":
    main()
