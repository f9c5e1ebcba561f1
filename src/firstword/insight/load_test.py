"""Load-tests a server, and sums up the latency and throughput that its users would see."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from firstword.insight.client import Client, TimedRequest

# Each of these words is one token in the common vocabularies, so words can count as tokens.
_WORDS = (
    "time year people way day man thing world life hand part child eye place work week case point "
    "number group problem fact house water room mother area money story month book job word side "
    "kind head service friend father power hour game line end member law car city name team idea"
)


@dataclass(frozen=True)
class Scenario:
    """One load to test: the size of the requests, and how they arrive.

    Either each of `users` sends its next request when its last is answered, or requests arrive as a
    Poisson process at `rate_per_s`.
    """

    prompt_tokens: int
    output_tokens: int
    shared_prefix_tokens: int
    requests: int
    users: int | None = None
    rate_per_s: float | None = None

    @property
    def shape(self) -> str:
        prefix = f"{self.shared_prefix_tokens} shared + " if self.shared_prefix_tokens else ""
        return f"{prefix}{self.prompt_tokens} in, {self.output_tokens} out"

    @property
    def load(self) -> str:
        return f"{self.rate_per_s:g}/s" if self.rate_per_s else f"{self.users} at once"


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p99: float


@dataclass(frozen=True)
class Report:
    """A scenario's results. They cover the requests that succeeded; with none, times are None."""

    scenario: Scenario
    failed: int
    errors: dict[str, int]
    prompt_tokens: int
    output_tokens: int
    duration_s: float
    output_tokens_per_s: float
    ttft_s: Percentiles | None
    tpot_s: Percentiles | None
    latency_s: Percentiles | None
    peak_kv_bytes: float | None

    def meets(self, ttft_s: float, tpot_s: float) -> bool:
        if self.failed or self.ttft_s is None or self.tpot_s is None:
            return False
        return self.ttft_s.p99 <= ttft_s and self.tpot_s.p99 <= tpot_s


def _words(count: int) -> str:
    """Returns unseeded random words, so that no earlier run has left them in a prefix cache."""
    return "".join(f" {word}" for word in random.choices(_WORDS.split(), k=count))


def run_scenario(client: Client, model: str, scenario: Scenario) -> Report:
    prefix = _words(scenario.shared_prefix_tokens)
    kv_levels: list[float] = []
    done = threading.Event()

    def watch_memory() -> None:
        while (level := client.kv_used_bytes()) is not None:
            kv_levels.append(level)
            if done.wait(0.25):
                return

    threading.Thread(target=watch_memory, daemon=True).start()
    gaps = random.Random(0)
    pool = ThreadPoolExecutor(scenario.users or scenario.requests)
    try:
        futures, due = [], time.perf_counter()
        for _ in range(scenario.requests):
            prompt = prefix + _words(scenario.prompt_tokens)
            time.sleep(max(0, due - time.perf_counter()))
            futures.append(pool.submit(client.complete, model, prompt, scenario.output_tokens))
            due += gaps.expovariate(scenario.rate_per_s) if scenario.rate_per_s else 0
        requests = [future.result() for future in futures]
    finally:
        done.set()
        pool.shutdown(wait=False, cancel_futures=True)
    return _summarize(scenario, requests, max(kv_levels, default=None))


def _summarize(scenario: Scenario, requests: Sequence[TimedRequest], kv: float | None) -> Report:
    good = [request for request in requests if request.error is None]

    def percentiles(figure: Callable[[TimedRequest], float]) -> Percentiles | None:
        values = list(map(figure, good))
        return Percentiles(*np.percentile(values, [50, 99]).tolist()) if good else None

    duration_s = max(e.ended_at for e in requests) - min(e.sent_at for e in requests)
    output_tokens = sum(request.output_tokens for request in good)
    return Report(
        scenario=scenario,
        failed=len(requests) - len(good),
        errors=dict(Counter(request.error for request in requests if request.error)),
        prompt_tokens=sum(request.prompt_tokens for request in good),
        output_tokens=output_tokens,
        duration_s=duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        ttft_s=percentiles(lambda request: request.ttft_s),
        tpot_s=percentiles(lambda request: request.tpot_s),
        latency_s=percentiles(lambda request: request.latency_s),
        peak_kv_bytes=kv,
    )


def by_shape(reports: Sequence[Report]) -> dict[str, list[Report]]:
    shapes: dict[str, list[Report]] = {}
    for report in reports:
        shapes.setdefault(report.scenario.shape, []).append(report)
    return shapes
