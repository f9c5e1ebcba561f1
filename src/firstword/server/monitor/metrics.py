"""Prometheus metrics. The engine keeps plain counters, which are read at each scrape."""

from collections.abc import Callable, Iterable, Iterator, Mapping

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
from firstword.service.registry import Registry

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
    """With several models or any adapter, the metrics of a model have the label `model`."""

    def __init__(self, models: Registry) -> None:
        self.registry = registry = CollectorRegistry()
        self._is_labelled = models.has_several or any(each.adapters for each in models.entries)
        labels = self._labels("model")
        ProcessCollector(registry=registry)
        registry.register(_EngineCollector(models, self._labels))

        def histogram(name: str, about: str) -> Histogram:
            return Histogram(
                f"firstword_{name}", about, labels, registry=registry, buckets=_BUCKETS_S
            )

        self._histograms = [
            histogram("ttft_seconds", "Arrival to first token, for each answer."),
            histogram("tpot_seconds", "Mean time between an answer's tokens."),
            histogram("queue_seconds", "Arrival to first step, for each answer."),
            histogram("latency_seconds", "Arrival to last token, for each answer."),
        ]
        self._answers = Counter(
            "firstword_answers", "Finished answers.", ["finish_reason", *labels], registry=registry
        )
        self.responses = Counter(
            "firstword_http_responses", "Responses by status.", ["status"], registry=registry
        )

    def observe(self, results: Iterable[Result], model: str) -> None:
        """Records the timings of finished answers."""
        labels = self._labels(model)
        ttft, tpot, queue, latency = (h.labels(*labels) if labels else h for h in self._histograms)
        for result in results:
            self._answers.labels(result.finish_reason, *labels).inc()
            ttft.observe(result.timings.ttft_s)
            queue.observe(result.timings.queue_s)
            latency.observe(result.timings.total_s)
            if len(result.token_ids) > 1:
                tpot.observe(result.timings.tpot_s)

    def _labels(self, model: str) -> list[str]:
        return [model] if self._is_labelled else []


class _EngineCollector(Collector):
    """A model that is unloaded drops out, and its counters start from 0 when it is loaded again."""

    def __init__(self, models: Registry, labels: Callable[[str], list[str]]) -> None:
        self._models, self._labels = models, labels

    def collect(self) -> Iterator[Metric]:
        entries = self._models.entries
        loaded = {e.offer.name: service.stats().totals for e in entries if (service := e.service)}
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, key, about in table if loaded else ():
                yield self._family(kind, name, about, {m: x[key] for m, x in loaded.items()})
        if self._models.has_several:
            are_loaded = {each.offer.name: each.offer.name in loaded for each in entries}
            yield self._family(GaugeMetricFamily, "model_loaded", "1 if it is loaded.", are_loaded)
            loads = {each.offer.name: each.loads for each in entries}
            yield self._family(CounterMetricFamily, "model_loads", "Times it was loaded.", loads)

    def _family(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        about: str,
        by_model: Mapping[str, float],
    ) -> Metric:
        family = kind(f"firstword_{name}", about, labels=self._labels("model"))
        for model, value in by_model.items():
            family.add_metric(self._labels(model), value)
        return family
