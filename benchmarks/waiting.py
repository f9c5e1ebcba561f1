"""How long requests wait for their first token: behind others, and after a restart.

The first part compares this checkout with an earlier release, through the public library alone.
Its measurements run in new processes, which are this file again.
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
from pathlib import Path

from firstword import LLM, SamplingParams

Figures = dict[str, float]
_ONE_TOKEN = SamplingParams(max_tokens=1)
_CLIENTS = 16
_REBOOTED = "After a restart, with an empty page cache"


def prompt(length: int, seed: int) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(1000, 40000), k=length)


def first_token_s(llm: LLM, tokens: list[int]) -> float:
    began = time.perf_counter()
    llm.generate([tokens], _ONE_TOKEN)
    return time.perf_counter() - began


def behind_a_long_prompt(llm: LLM, seed: int) -> Figures:
    first_token_s(llm, prompt(3000, -1))  # it touches the memory
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first_token_s, llm, prompt(3000, seed))
        time.sleep(random.Random(seed).uniform(0.1, 0.5))
        return {"16 tokens behind 3,000: TTFT in seconds": first_token_s(llm, prompt(16, seed))}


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


def beside_the_release(arguments: argparse.Namespace, cache: str) -> None:
    from harness import hub_id, print_header, print_row

    print_header("Figure", "Now", "Before", "Ratio")
    for work, size in (("behind_a_long_prompt", "135M"), ("mixed_crowd", "360M")):
        sides = [(sys.executable, f"{cache}/now", []), (arguments.python, f"{cache}/old", [])]
        for seed in range(arguments.rounds):
            for python, folder, runs in sides[:: -1 if seed % 2 else 1]:
                runs.append(measure(python, work, hub_id(size), seed, cache_dir=folder))
        for name in sides[0][2][0]:
            now, before = (statistics.median(run[name] for run in runs) for *_, runs in sides)
            print_row(f"{size}, {name}", f"{now:.2f}", f"{before:.2f}", f"{now / before:.3f}")


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def the_disk_cache(arguments: argparse.Namespace, cache: str) -> None:
    from harness import hub_id, print_header, print_row

    model, options = hub_id("360M"), {"cache_dir": f"{cache}/now", "disk_cache": "2GiB"}
    print_header("360M, a prompt of 4,000 tokens", "Seconds to the first token")
    seconds: dict[str, list[float]] = {"Cold": [], "After a restart": [], _REBOOTED: []}
    for seed in range(arguments.rounds):
        for name, runs in seconds.items():
            if name == _REBOOTED:
                drop_from_page_cache(Path(cache))
            runs.append(measure(sys.executable, "long_prompt", model, seed, **options)["seconds"])
    for name, runs in seconds.items():
        print_row(name, f"{statistics.median(runs):.2f} ({min(runs):.2f} to {max(runs):.2f})")

    # The machine's speed drifts by more than writing costs, so this takes many short pairs.
    with LLM(model, cache_dir=options["cache_dir"]) as plain, LLM(model, **options) as writing:
        ratios = []
        for seed in range(12 * arguments.rounds):
            spent = {}
            for llm in (plain, writing)[:: -1 if seed % 2 else 1]:
                spent[llm] = first_token_s(llm, prompt(1024, seed))
                time.sleep(0.2)  # the last writes must not slow the other side
            ratios.append(spent[writing] / spent[plain])
    print_header("360M, prompts of 1,024 tokens", "First quartile", "Median", "Third quartile")
    print_row(
        "TTFT while writing, over without", *(f"{q:.3f}" for q in statistics.quantiles(ratios))
    )


def main() -> None:
    parts = {"release": beside_the_release, "disk": the_disk_cache}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python in which the earlier release is installed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        for name in arguments.only:
            parts[name](arguments, cache)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        work, model, seed, options = json.loads(sys.argv[2])
        with LLM(model, **options) as llm:
            print(json.dumps(WORKS[work](llm, seed)))
    else:
        main()
