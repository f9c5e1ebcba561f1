"""Checks that a GPU gives the CPU's bits, and times it on random weights of Llama 3.1 8B's shape.

    python benchmarks/gpu.py                           # everything, with no network and no model
    python benchmarks/gpu.py --only q8 --work one --profile
    python benchmarks/gpu.py --tiny --device cpu       # tries this script without a GPU

Tokens/s are those of the engine: its scheduler, greedy sampling, and no drafts. Beside them is the
time of the same steps on the bare runner. The peer is transformers, in gpu_peer.py.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np

from firstword import SamplingParams
from firstword.config import EngineOptions, KVMemory
from firstword.devices.device import Runner
from firstword.engine.engine import Engine
from firstword.engine.job import Job
from firstword.engine.tasks import Generate
from firstword.graph.layouts import PANEL_ROWS, panels_shape
from firstword.graph.packed import PackedMatrix, Weights
from firstword.graph.tracer import trace
from firstword.insight.limits import fill_randomly
from firstword.insight.shapes import BUILT_IN
from firstword.models import build_model, text_settings
from firstword.sampling.sampler import Sampler
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS, StepPlan
from firstword.worker.building import BuiltRunner, build_runner
from firstword.worker.fingerprint import Fingerprint
from firstword.worker.packing import choose_layouts
from firstword.worker.resources import resources
from harness import print_header, print_row

PEER_LIMIT_S = 330
SPARE_PANELS = 512  # each matrix starts at another of these, so that no two are equal
GREEDY = SamplingParams(temperature=0, top_p=1, seed=0)
TINY = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}


@dataclass(frozen=True)
class Load:
    users: int
    prompt: int  # tokens for each user
    steps: int  # of decoding in one timed run; with none, the prompt is timed

    @property
    def name(self) -> str:
        if not self.steps:
            return f"Prefill of {self.prompt:,} tokens"
        return f"Decode, {self.users} user{'s' * (self.users > 1)} from depth {self.prompt}"

    @property
    def tokens(self) -> int:
        return self.users * (self.steps or self.prompt)


LOADS = {"one": Load(1, 128, 64), "prefill": Load(1, 2048, 0), "many": Load(64, 512, 16)}
TINY_LOADS = {"one": Load(1, 8, 4), "prefill": Load(1, 48, 0), "many": Load(6, 8, 2)}


@cache
def random_panels(layout: str, rows: int, columns: int) -> np.ndarray:
    """Packs random codes with scales that keep the size of a matrix's input."""
    panels = np.empty(panels_shape(layout, rows + SPARE_PANELS * PANEL_ROWS, columns), np.uint8)
    fill_randomly(panels.ravel(), seed=columns)
    # A bundle starts with two halves for each row: q8's two scales, or a scale and an offset.
    bundles = panels.reshape(-1, panels_shape(layout, 1, 1)[1])
    halves = bundles[:, : 4 * PANEL_ROWS].view(np.float16).reshape(-1, 2, PANEL_ROWS)
    code_spread = {"q8": 256, "q4_offset": 16}[layout] / 12**0.5
    scales = np.random.default_rng(0).random(halves.shape, np.float32) + 0.75
    scales /= 1.25 * code_spread * columns**0.5
    if layout == "q4_offset":
        scales[:, 1] = -7.5 * scales[:, 0]
    halves[:] = scales
    return panels


class RandomLlama:
    """A `WeightSource` whose matrices overlap in host memory. A GPU gets a copy of each."""

    name = "The random model"
    fingerprint = Fingerprint(first_rows="", contents="", formats="")

    def __init__(self, config: dict, weight_format: str) -> None:
        model = build_model(text_settings(config, self.name))
        self.graph, self.max_context = trace(model.forward), model.max_context
        self.weight_format = weight_format
        self.layouts = choose_layouts(self.graph, lambda _: "bf16", weight_format)
        self.smallest_layouts = self.layouts

    def load(self) -> Weights:
        weights, generator = Weights(), np.random.default_rng(0)
        for index, (matrix, layout) in enumerate(self.layouts.items()):
            kind = layout, matrix.columns
            rows = max(m.rows for m, to in self.layouts.items() if (to, m.columns) == kind)
            panels = random_panels(layout, rows, matrix.columns)
            whole = PackedMatrix(layout, len(panels) * PANEL_ROWS, matrix.columns, panels)
            weights.matrices[matrix] = whole.part(index % SPARE_PANELS * PANEL_ROWS, matrix.rows)
        for vector in self.graph.vectors:
            weights.vectors[vector] = generator.random(vector.size, np.float32) + 0.5
        return weights


def build(config: dict, weights: str, options: EngineOptions, sizes: list[tuple[int, int]]):
    """Its pool holds any one of `sizes`, which are numbers of sequences and their lengths."""
    pool = KVMemory(max(n * (length + BLOCK_TOKENS) for n, length in sizes), in_tokens=True)
    context = max(length for _, length in sizes)
    options = replace(options, weights=weights, kv_memory=pool, max_context=context)
    return build_runner(RandomLlama(config, weights), options)


class Recorder:
    """A job's listener, which keeps each token with its log-probabilities."""

    may_end_answer = False

    def __init__(self) -> None:
        self.taken = []

    def take(self, token, logprob) -> bool:
        self.taken.append((token, logprob))
        return False

    def fail(self, error: Exception) -> None:
        raise error

    def flush(self, *_) -> None:
        pass

    report_progress = finish = flush


def make_engine(runner: Runner) -> Engine:
    """Prompts get whole steps even while others decode, so that all users reach the same depth."""
    scheduler = Scheduler(list(runner.groups), step_rows=runner.step_rows, tpot_target_s=1e6)
    return Engine(scheduler, runner, drafter=None)


def submit(engine: Engine, prompt: list[int], tokens: int, params=GREEDY) -> Job:
    task = Generate(
        sampler=Sampler(params, prompt, ()),
        max_length=len(prompt) + tokens,
        eos_ids=(),
        wants_logprobs=params.logprobs is not None,
    )
    engine.add(job := Job(Sequence(prompt), task, Recorder()))
    return job


def finish(engine: Engine) -> None:
    while engine.is_busy:
        engine.step()


# The bit checks.


def logits_of(runner: Runner, prompts: list[list[int]], decoded: int) -> tuple[np.ndarray, ...]:
    """Gives the logits that end the prefill, and those of the last tokens, fed one at a time."""
    users, length = len(prompts), len(prompts[0])
    prefilled, rows = length - decoded, []
    starts = [*range(0, prefilled, runner.step_rows // users), *range(prefilled, length)]
    for start, end in zip(starts, [*starts[1:], length], strict=True):
        size = end - start
        wanted = range(size - 1, size * users, size) if end >= prefilled else ()
        plan = StepPlan.side_by_side(runner.groups, [p[start:end] for p in prompts], start, wanted)
        rows += [row.copy() for row in runner.outputs(plan)]
    return np.array(rows[:users]), np.array(rows[users:])


def answers_of(runner: Runner, prompts: list[list[int]]) -> list[tuple]:
    settings = [
        {"temperature": 0, "top_p": 1},
        {"temperature": 1, "top_p": 1, "logprobs": 3},
        {"temperature": 0.7, "top_p": 0.9, "logprobs": 0},
        {"temperature": 1.2, "top_p": 1, "top_k": 40, "min_p": 0.05, "repetition_penalty": 1.3},
    ]
    engine = make_engine(runner)
    jobs = [
        submit(engine, list(prompt), 3, SamplingParams(seed=i, **settings[i % len(settings)]))
        for i, prompt in enumerate(prompts)
    ]
    finish(engine)
    return [taken for job in jobs for taken in job.listener.taken]


def check_bits(config: dict, options: EngineOptions, users: int, length: int) -> bool:
    config = config | {"num_hidden_layers": 2}
    pick = partial(random.Random(0).choices, range(config["vocab_size"]))
    long, short = [pick(k=length)], [pick(k=5) for _ in range(users)]
    names = [f"Prefill of {length - 3} tokens", "Decode, 1 user"]
    names += [f"Prefill, {users} users", f"Decode, {users} users"]

    def results(weights: str, device: str) -> tuple[list[np.ndarray], list[tuple]]:
        sizes = [(1, length), (users, 8)]
        runner = build(config, weights, replace(options, device=device), sizes).runner
        logits = [*logits_of(runner, long, decoded=3), *logits_of(runner, short, decoded=1)]
        return logits, answers_of(runner, short)

    print_header("Against the CPU, on 2 layers", "Weights", "Compared", "Different", "By at most")
    differences = 0
    for weights in ("q8", "q4"):
        logits, answers = results(weights, options.device)
        cpu_logits, cpu_answers = results(weights, "cpu")
        for name, ours, theirs in zip(names, logits, cpu_logits, strict=True):
            assert np.isfinite(theirs).all() and theirs.std() > 0.1
            count = np.count_nonzero(ours.view(np.uint32) != theirs.view(np.uint32))
            print_row(name, weights, f"{ours.size:,} logits", count, np.abs(ours - theirs).max())
            differences += count
        count = sum(ours != theirs for ours, theirs in zip(answers, cpu_answers, strict=True))
        print_row("Sampling, with log-probabilities", weights, f"{len(answers)} tokens", count, "")
        differences += count
    return differences == 0


# The timings.


def median_seconds(run: Callable[[], object], repeats: int) -> float:
    def timed() -> float:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    return statistics.median(timed() for _ in range(repeats))


def replay(runner: Runner, plans: list[StepPlan]) -> None:
    for plan in plans:
        runner.run(plan)


def time_engine(runner: Runner, load: Load, vocab_size: int, repeats: int):
    """Gives the median seconds of a run, and the plans of one more run, which warms it up."""
    engine, pick = make_engine(runner), partial(random.Random(0).choices, range(vocab_size))

    def decode() -> None:
        for _ in range(load.steps):
            engine.step()

    def prefill() -> None:
        submit(engine, prompts.pop(), 1)
        finish(engine)

    prompts = [pick(k=load.prompt) for _ in range(load.users if load.steps else 1 + repeats)]
    if load.steps:
        jobs = [submit(engine, prompt, sys.maxsize) for prompt in prompts]
        while not all(job.listener.taken for job in jobs):
            engine.step()
    run = decode if load.steps else prefill
    with mock.patch.object(runner, "start", wraps=runner.start) as start:
        run()
    seconds = median_seconds(run, repeats)
    assert not engine.scheduler.num_preemptions
    return seconds, [call.args[0] for call in start.call_args_list]


def time_loads(built: BuiltRunner, loads: list[Load], vocab_size: int, bandwidth, arguments):
    runner, setup, plans, speeds = built.runner, built.setup, {}, {}
    columns = "Tokens/s", "Engine's step, ms", "Runner's step, ms", "GB/s read", "Of the bandwidth"
    print_header(f"{setup.weight_format} weights", *columns)
    for load in loads:
        seconds, plans[load] = time_engine(runner, load, vocab_size, arguments.repeats)
        bare_s = median_seconds(partial(replay, runner, plans[load]), arguments.repeats)
        steps, speeds[load] = len(plans[load]), load.tokens / seconds
        read = setup.step.matrix_bytes() + load.users * load.prompt * setup.step.kv_bytes
        rate = steps * read / seconds
        print_row(
            load.name,
            f"{speeds[load]:,.1f}",
            *(f"{1000 * each / steps:.3f}" for each in (seconds, bare_s)),
            f"{rate / 1e9:,.0f}" if load.steps else "",
            f"{rate / bandwidth:.0%}" if load.steps and bandwidth else "",
        )
    for load in loads if arguments.profile else ():
        before = runner.seconds_by_operation()
        replay(runner, plans[load])
        spent = {k: s - before.get(k, 0) for k, s in runner.seconds_by_operation().items()}
        print_header(f"{load.name}, {setup.weight_format}", "Microseconds a step")
        for label, seconds in sorted(spent.items(), key=lambda item: -item[1]):
            print_row(label, f"{1e6 * seconds / len(plans[load]):,.1f}")
    return speeds


def time_peer(config: dict, loads: list[Load], device: str, repeats: int) -> Iterator[float]:
    """Yields the seconds of each load that the peer finishes within its time."""
    order = {"config": config, "loads": list(map(vars, loads)), "device": device}
    script = Path(__file__).with_name("gpu_peer.py")
    command = [
        "timeout",
        str(PEER_LIMIT_S),
        sys.executable,
        script,
        json.dumps(order),
        str(repeats),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
        yield from map(float, peer.stdout)
    if peer.returncode:
        print(f"The peer failed, or took more than {PEER_LIMIT_S} s.")


def read_arguments() -> argparse.Namespace:
    parts = ["bits", "q8", "q4", "peer"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--work", nargs="+", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--layers", type=int, help="of the timed models, instead of 32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also time each operation")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and tiny loads")
    parser.add_argument("--device", default="cuda")
    return parser.parse_args()


def main() -> None:
    arguments, began = read_arguments(), time.perf_counter()
    options = EngineOptions.resolve({"device": arguments.device})
    config = BUILT_IN["llama-3.1-8b"] | (TINY if arguments.tiny else {})
    config["num_hidden_layers"] = arguments.layers or config["num_hidden_layers"]
    table = TINY_LOADS if arguments.tiny else LOADS
    loads = [table[name] for name in arguments.work]

    def note(text: str) -> None:
        print(f"\n[{time.perf_counter() - began:.1f} s] {text}", flush=True)

    device = resources().device(options)
    bandwidth = device.bandwidth() if device.has_own_memory else None
    note(device.name + (f" reads {bandwidth / 1e9:,.0f} GB/s" if bandwidth else ""))
    is_exact, speeds = True, {}
    if "bits" in arguments.only:
        is_exact = check_bits(config, options, table["many"].users, 40 if arguments.tiny else 603)
        note("The bits are the CPU's" if is_exact else "THE BITS DIFFER FROM THE CPU'S")
    for weights in (part for part in ("q8", "q4") if part in arguments.only):
        # The first users decode while the prompts of the others are computed.
        runs = 1 + arguments.repeats
        sizes = [(x.users, x.prompt + 3 * x.users + runs * x.steps) for x in loads]
        free_bytes, built = device.free_bytes(), build(config, weights, options, sizes)
        note(
            f"{config['num_hidden_layers']} layers have {built.setup.weight_bytes / 1e9:.2f} GB of "
            f"weights, and took {(free_bytes - device.free_bytes()) / 1e9:.2f} GB with their caches"
        )
        speeds[weights] = time_loads(built, loads, config["vocab_size"], bandwidth, arguments)
        del built
    if "peer" in arguments.only:
        note("Starting transformers")
        print_header("transformers in bf16", "Tokens/s", *(f"Ours in {w}, times" for w in speeds))
        for index, seconds in enumerate(
            time_peer(config, loads, options.device, arguments.repeats)
        ):
            load = loads[index]
            ratios = (f"{ours[load] * seconds / load.tokens:.2f}" for ours in speeds.values())
            print_row(load.name, f"{load.tokens / seconds:,.1f}", *ratios)
    note("Done")
    sys.exit(0 if is_exact else 1)


if __name__ == "__main__":
    main()
