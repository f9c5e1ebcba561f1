"""Prometheus metrics. The engine only counts; its numbers are read when somebody asks."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from firstword.request import Result
from firstword.service.service import Service

_BUCKETS_S = [0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2, 5, 10]
_BUCKETS_S += [20, 40, 80, 160, 320, 640]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, about: str) -> Histogram:
            return Histogram(f"firstword_{name}", about, registry=registry, buckets=_BUCKETS_S)

        self._ttft = histogram("ttft_seconds", "Arrival to first token, for each answer.")
        self._tpot = histogram("tpot_seconds", "Mean time between an answer's tokens.")
        self._queue = histogram("queue_seconds", "Arrival to first step, for each answer.")
        self._latency = histogram("latency_seconds", "Arrival to last token, for each answer.")
        self._answers = Counter(
            "firstword_answers", "Finished answers.", ["finish_reason"], registry=registry
        )
        self.responses = Counter(
            "firstword_http_responses", "Responses by status.", ["status"], registry=registry
        )

    def watch(self, service: Service) -> None:
        self.registry.register(_EngineCollector(service))

    def observe(self, results: Iterable[Result]) -> None:
        for result in results:
            self._answers.labels(result.finish_reason).inc()
            self._ttft.observe(result.timings.ttft_s)
            self._queue.observe(result.timings.queue_s)
            self._latency.observe(result.timings.total_s)
            if len(result.token_ids) > 1:
                self._tpot.observe(result.timings.tpot_s)


class _EngineCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        loop = self._service.loop
        counted, scheduler = loop.engine.counters, loop.engine.scheduler
        pool, side, appetite = scheduler.pool, scheduler.side.pool, self._service.setup.appetite

        def in_bytes(blocks: int, aside: int) -> int:
            return blocks * appetite.block + aside * (appetite.window_block or appetite.slot)

        used, capacity = in_bytes(pool.num_used, side.num_used), in_bytes(pool.size, side.size)
        cached = in_bytes(pool.num_cached, side.num_cached)
        for name, about, count in (
            ("prompt_tokens", "Prompt tokens admitted, cached or not.", counted.prompt_tokens),
            ("prefix_hit_tokens", "Prompt tokens found in the cache.", counted.cached_tokens),
            ("computed_tokens", "Tokens run through the model.", counted.computed_tokens),
            ("generated_tokens", "Tokens added to answers.", counted.generated_tokens),
            ("drafted_tokens", "Guesses that were checked.", counted.drafted_tokens),
            ("accepted_tokens", "Guesses that were right.", counted.accepted_tokens),
            ("steps", "Forward passes.", counted.steps),
            (
                "preemptions",
                "Sequences that had to give up their blocks.",
                scheduler.num_preemptions,
            ),
            ("aborts", "Answers dropped because nobody was waiting.", counted.aborted),
        ):
            yield CounterMetricFamily(f"firstword_{name}", about, count)
        for name, about, level in (
            ("requests_running", "Sequences that hold blocks.", len(scheduler.running)),
            ("requests_waiting", "Sequences in the queue.", loop.num_waiting),
            ("kv_used_bytes", "KV held by running sequences.", used),
            ("kv_cached_bytes", "KV kept only for prefix hits.", cached),
            ("kv_capacity_bytes", "Size of the KV pool.", capacity),
        ):
            yield GaugeMetricFamily(f"firstword_{name}", about, level)
        yield GaugeMetricFamily("firstword_kv_usage_ratio", "Used over capacity.", used / capacity)
