"""Collects what the web page's engine view shows: counts and times, but nobody's text."""

import statistics
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict

from firstword.request import Result
from firstword.server.json_text import Json
from firstword.server.monitor.diagnosis import Pressure, Sample, diagnose
from firstword.service.base import BaseService

_RECENT_S, _RECENT_ANSWERS = 300, 120
_MAP_CELLS = 512


class Live:
    """Remembers the latest answers, and describes them along with the engine's present state."""

    def __init__(self) -> None:
        # Each sample is kept with the totals of preemptions and refusals that preceded it.
        self._samples: deque[tuple[Sample, int, int]] = deque(maxlen=_RECENT_ANSWERS)
        self._totals_before = 0, 0
        self.refusals = 0  # requests that were turned away from a full queue

    def observe(self, results: Iterable[Result], service: BaseService) -> None:
        stats = service.stats()
        for result in results:
            sample = Sample(
                at=time.monotonic(),
                queue_s=result.timings.queue_s,
                ttft_s=result.timings.ttft_s,
                tpot_s=result.timings.tpot_s,
                prompt_tokens=len(result.prompt_token_ids),
                cached_tokens=result.cached_tokens,
                output_tokens=len(result.token_ids),
                running=1 + stats.largest_batch,
            )
            self._samples.append((sample, *self._totals_before))
        self._totals_before = int(stats.totals["preemptions"]), self.refusals

    def snapshot(self, service: BaseService) -> Json:
        now, stats, setup = time.monotonic(), service.stats(), service.setup
        status = stats.totals
        recent = [entry for entry in self._samples if now - entry[0].at < _RECENT_S]
        samples = [sample for sample, *_ in recent]
        preemptions, refusals = recent[0][1:] if recent else self._totals_before
        held_bytes = status["kv_used_bytes"] + status["kv_cached_bytes"]
        batch_size = round(statistics.median(s.running for s in samples)) if samples else 1
        pressure = Pressure(
            preemptions=int(status["preemptions"]) - preemptions,
            refusals=self.refusals - refusals,
            pool_is_full=held_bytes > 0.9 * status["kv_capacity_bytes"],
            batch_slowdown=stats.batch_slowdown(batch_size),
        )
        return {
            **status,
            "now": now,
            "model": service.name,
            "about": f"{setup.weight_format} weights, {service.options.kv_cache} KV",
            "sampling": service.sampling_defaults,
            "trouble": stats.trouble,
            "maps": list(map(asdict, stats.block_maps(_MAP_CELLS))),
            "answers": [[sample.ttft_s, sample.tpot_s] for sample in samples],
            "findings": list(map(asdict, diagnose(samples, pressure, setup, service.options))),
        }
