"""Collects what the web page's engine view shows: counts and times, but nobody's text."""

import statistics
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict
from weakref import WeakKeyDictionary

from firstword.request import Result
from firstword.server.json_text import Json
from firstword.server.monitor.diagnosis import Pressure, Sample, diagnose
from firstword.service.base import BaseService

_RECENT_S, _RECENT_ANSWERS = 300, 120
_MAP_CELLS = 512


class _History:
    def __init__(self) -> None:
        # Each sample is kept with the totals of preemptions and refusals that preceded it.
        self.samples: deque[tuple[Sample, int, int]] = deque(maxlen=_RECENT_ANSWERS)
        self.totals_before = 0, 0


class Live:
    """Remembers each loaded model's latest answers, and describes them and its engine's state."""

    def __init__(self) -> None:
        self._histories = WeakKeyDictionary[BaseService, _History]()
        self.refusals = 0  # requests that were turned away from a full queue

    def observe(self, results: Iterable[Result], service: BaseService) -> None:
        stats, history = service.stats(), self._histories.setdefault(service, _History())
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
            history.samples.append((sample, *history.totals_before))
        history.totals_before = int(stats.totals["preemptions"]), self.refusals

    def snapshot(self, service: BaseService) -> Json:
        now, stats, setup = time.monotonic(), service.stats(), service.setup
        status, history = stats.totals, self._histories.get(service, _History())
        recent = [entry for entry in history.samples if now - entry[0].at < _RECENT_S]
        samples = [sample for sample, *_ in recent]
        preemptions, refusals = recent[0][1:] if recent else history.totals_before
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
