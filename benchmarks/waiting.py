"""How long requests wait for their first token: behind others, and after a restart.

The first two parts compare this checkout with an earlier release, through the public library alone.
Each measurement runs in a new process, which is this file again.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from firstword import LLM, SamplingParams

Figures = dict[str, float]
_ONE_TOKEN = SamplingParams(max_tokens=1)
_CLIENTS = 16


def prompt(length: int, seed: int) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(1000, 40000), k=length)


def first_token_s(llm: LLM, tokens: list[int]) -> float:
    began = time.perf_counter()
    llm.generate([tokens], _ONE_TOKEN)
    return time.perf_counter() - began


def behind_a_long_prompt(llm: LLM, seed: int) -> Figures:
    first_token_s(llm, prompt(3000, -1))  # it touches the memory
    alone_s = first_token_s(llm, prompt(3000, seed + 100)) + first_token_s(llm, prompt(16, -1))
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(first_token_s, llm, prompt(3000, seed))
        time.sleep(random.Random(seed).uniform(0.1, 0.5))
        short_s = first_token_s(llm, prompt(16, seed))
    return {
        "16 tokens behind 3,000: seconds to the first token": short_s,
        "The long prompt's time, over that of both alone": long.result() / alone_s,
    }


def mixed_crowd(llm: LLM, seed: int) -> Figures:
    lengths = [round(32 * 125 ** (client / (_CLIENTS - 1))) for client in range(_CLIENTS)]
    random.Random(seed).shuffle(lengths)
    params = SamplingParams(max_tokens=32, ignore_eos=True, seed=seed)
    began, answers = time.perf_counter(), []
    with ThreadPoolExecutor(_CLIENTS) as pool:
        for length in lengths:
            answers.append(pool.submit(llm.generate, [prompt(length, seed)], params))
            time.sleep(0.01)  # so that they arrive in this order
    seconds = time.perf_counter() - began
    waits = [answer.result()[0].timings.ttft_s for answer in answers]
    return {
        "16 prompts of 32 to 4,000 tokens: median seconds to the first": statistics.median(waits),
        "Their tokens/s, in and out": (sum(lengths) + 32 * _CLIENTS) / seconds,
    }


def long_prompt(llm: LLM, seed: int) -> Figures:
    return {"seconds": first_token_s(llm, prompt(4000, seed))}


WORKS = {work.__name__: work for work in (behind_a_long_prompt, mixed_crowd, long_prompt)}


def measure(python: str, work: str, model: str, seed: int, **options: str) -> Figures:
    environment = dict(os.environ)
    if python != sys.executable:
        environment.pop("PYTHONPATH", None)
    command = [python, "-P", __file__, "--measure", json.dumps([work, model, seed, options])]
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def main() -> None:
    from harness import hub_id, print_header, print_row

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python in which the earlier release is installed")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    seeds = range(arguments.rounds)
    with tempfile.TemporaryDirectory() as cache:
        print_header("Figure", "Now", "Before", "Ratio")
        for work, size in (("behind_a_long_prompt", "135M"), ("mixed_crowd", "360M")):
            sides = [(sys.executable, f"{cache}/now", []), (arguments.python, f"{cache}/old", [])]
            for seed in seeds:
                for python, folder, runs in sides[:: -1 if seed % 2 else 1]:
                    runs.append(measure(python, work, hub_id(size), seed, cache_dir=folder))
            for name in sides[0][2][0]:
                now, before = (statistics.median(run[name] for run in runs) for *_, runs in sides)
                print_row(f"{size}, {name}", f"{now:.2f}", f"{before:.2f}", f"{now / before:.3f}")

        print_header("360M, a prompt of 4,000 tokens", "Seconds to the first token")
        disk = {"disk_cache": "2GiB"}
        cases = {"No disk cache": {}, "Cold, and writing": disk, "After a restart": disk}
        seconds: dict[str, list[float]] = {name: [] for name in cases}
        for seed in seeds:
            plain, *cached = cases
            for name in [*cached, plain] if seed % 2 else cases:
                options = cases[name] | {"cache_dir": f"{cache}/now"}
                run = measure(sys.executable, "long_prompt", hub_id("360M"), seed, **options)
                seconds[name].append(run["seconds"])
        for name, runs in seconds.items():
            print_row(name, f"{statistics.median(runs):.2f} ({min(runs):.2f} to {max(runs):.2f})")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        work, model, seed, options = json.loads(sys.argv[2])
        with LLM(model, **options) as llm:
            print(json.dumps(WORKS[work](llm, seed)))
    else:
        main()
