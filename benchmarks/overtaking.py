"""How many steps a 16-token request waits behind each kind of long work, and what that work loses.

Steps are those that end between the short request's submission and its token, its own included.
Each round times the long work once alone and once overtaken, in alternating order.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from firstword import LLM, SamplingParams
from harness import hub_id, print_header, print_row
from waiting import first_token_s, prompt

Request = tuple[list[list[int]], SamplingParams]
_seeds = itertools.count()  # no two prompts are alike, so nothing is cached


def request(prompts: int, length: int, tokens: int, n: int = 1) -> Request:
    params = SamplingParams(max_tokens=tokens, n=n, ignore_eos=True, seed=0)
    return [prompt(length, next(_seeds)) for _ in range(prompts)], params


# Each kind of work has a size of pool in tokens, and its requests in their order of arrival.
WORKS: dict[str, tuple[int, Callable[[], list[Request]]]] = {
    "One prompt of 3,000 tokens": (16384, lambda: [request(1, 3000, 1)]),
    "Two requests with n: 128": (16384, lambda: [request(1, 8, 12, n=128) for _ in range(2)]),
    "One request of 2,000 prompts": (16384, lambda: [request(2000, 2, 1)]),
    "A prompt that does not yet fit": (2048, lambda: [request(1, 100, 250), request(1, 2000, 1)]),
}


def run(llm: LLM, requests: list[Request], short_after_s: float | None) -> tuple[float, int, float]:
    """Gives the long work's seconds, and the short request's steps and seconds."""
    steps, short_s, began = 0, 0.0, time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = []
        for each in requests:
            answers.append(pool.submit(llm.generate, *each))
            time.sleep(0.02)
        if short_after_s is not None:
            time.sleep(short_after_s)
            before = llm._service.stats().totals["steps"]
            short_s = first_token_s(llm, prompt(16, next(_seeds)))
            steps = llm._service.stats().totals["steps"] - before
            assert not answers[-1].done(), "the short request had nothing to wait behind"
    for answer in answers:
        answer.result()
    return time.perf_counter() - began, steps, short_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, generator = parser.parse_args().rounds, random.Random(0)
    columns = "Median steps", "Most steps", "TTFT, s", "Its time over both alone, quartiles"
    print_header("135M: ahead of the short request", *columns)
    for name, (pool_tokens, requests) in WORKS.items():
        with LLM(hub_id("135M"), kv_memory=f"{pool_tokens}tokens", draft="off") as llm:
            run(llm, requests(), None)  # this touches the memory
            figures = []
            for index in range(rounds):
                delays = [None, generator.uniform(0.2, 0.6)][:: -1 if index % 2 else 1]
                runs = {delay is None: run(llm, requests(), delay) for delay in delays}
                alone_s = runs[True][0] + first_token_s(llm, prompt(16, next(_seeds)))
                figures.append((runs[False][0] / alone_s, *runs[False][1:]))
        ratios, steps, seconds = zip(*figures, strict=True)
        quartiles = ", ".join(f"{each:.2f}" for each in statistics.quantiles(ratios))
        ttft = f"{statistics.median(seconds):.2f}"
        print_row(name, statistics.median(steps), max(steps), ttft, quartiles)


if __name__ == "__main__":
    main()
