"""Prometheus metrics. The engine keeps plain counters, which are read at each scrape."""

from collections.abc import Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from firstword.request import Result
from firstword.service.base import BaseService

_BUCKETS_S = [0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2, 5, 10]
_BUCKETS_S += [20, 40, 80, 160, 320, 640]
# Each row has a metric's name, its key in the service's status, and its help text.
_COUNTERS = [
    ("prompt_tokens", "prompt_tokens", "Prompt tokens admitted, cached or not."),
    ("prefix_hit_tokens", "cached_tokens", "Prompt tokens found in the cache."),
    ("disk_hit_tokens", "disk_hit_tokens", "Prompt tokens read from the disk cache."),
    ("disk_written_bytes", "disk_written_bytes", "KV written to the disk cache."),
    ("computed_tokens", "computed_tokens", "Tokens run through the model."),
    ("generated_tokens", "generated_tokens", "Tokens added to answers."),
    ("drafted_tokens", "drafted_tokens", "Draft tokens that were checked."),
    ("accepted_tokens", "accepted_tokens", "Draft tokens that were accepted."),
    ("steps", "steps", "Forward passes."),
    ("preemptions", "preemptions", "Sequences that had to give up their blocks."),
    ("aborts", "aborted", "Answers dropped because nobody was waiting."),
    ("restarts", "restarts", "Restarts of the MPI job."),
    ("kv_transfer_bytes", "kv_transfer_bytes", "KV sent from replicas that prefill."),
    ("kv_transfer_seconds", "kv_transfer_seconds", "The time that those transfers took."),
]
_GAUGES = [
    ("requests_running", "running", "Sequences that hold blocks."),
    ("requests_waiting", "waiting", "Sequences in the queue."),
    ("kv_used_bytes", "kv_used_bytes", "KV held by running sequences."),
    ("kv_cached_bytes", "kv_cached_bytes", "KV kept only for prefix hits."),
    ("kv_capacity_bytes", "kv_capacity_bytes", "Size of the KV pool."),
    ("kv_usage_ratio", "kv_usage", "Used over capacity."),
]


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

    def watch(self, service: BaseService) -> None:
        """Adds the engine's counters and gauges, once the model has loaded."""
        self.registry.register(_EngineCollector(service))

    def observe(self, results: Iterable[Result]) -> None:
        """Records the timings of finished answers."""
        for result in results:
            self._answers.labels(result.finish_reason).inc()
            self._ttft.observe(result.timings.ttft_s)
            self._queue.observe(result.timings.queue_s)
            self._latency.observe(result.timings.total_s)
            if len(result.token_ids) > 1:
                self._tpot.observe(result.timings.tpot_s)


class _EngineCollector(Collector):
    def __init__(self, service: BaseService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        status = self._service.stats().totals
        for family, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, key, about in table:
                yield family(f"firstword_{name}", about, status[key])
