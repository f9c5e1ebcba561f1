"""Collects what the web page's engine view shows: counts and times, but nobody's text."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict

from firstword.request import Result
from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.cost import StepSize
from firstword.server.json_text import Json
from firstword.server.monitor.diagnosis import Pressure, Sample, diagnose
from firstword.service.service import Service
from firstword.service.status import read_status

_RECENT_S, _RECENT_ANSWERS = 300, 120
_MAP_CELLS = 512


class Live:
    """Remembers the latest answers, and describes them along with the engine's present state."""

    def __init__(self) -> None:
        # Each sample is kept with the totals of preemptions and refusals that preceded it.
        self._samples: deque[tuple[Sample, int, int]] = deque(maxlen=_RECENT_ANSWERS)
        self._totals_before = 0, 0
        self.refusals = 0  # requests that were turned away from a full queue

    def observe(self, results: Iterable[Result], service: Service) -> None:
        schedulers = [engine.scheduler for engine in service.router.engines]
        running = 1 + max(len(scheduler.running) for scheduler in schedulers)
        for result in results:
            sample = Sample(
                at=time.monotonic(),
                queue_s=result.timings.queue_s,
                ttft_s=result.timings.ttft_s,
                tpot_s=result.timings.tpot_s,
                prompt_tokens=len(result.prompt_token_ids),
                cached_tokens=result.cached_tokens,
                output_tokens=len(result.token_ids),
                running=running,
            )
            self._samples.append((sample, *self._totals_before))
        preemptions = sum(scheduler.num_preemptions for scheduler in schedulers)
        self._totals_before = preemptions, self.refusals

    def snapshot(self, service: Service) -> Json:
        now, status, setup = time.monotonic(), read_status(service), service.setup
        recent = [entry for entry in self._samples if now - entry[0].at < _RECENT_S]
        samples = [sample for sample, *_ in recent]
        preemptions, refusals = recent[0][1:] if recent else self._totals_before
        held_bytes = status["kv_used_bytes"] + status["kv_cached_bytes"]
        pressure = Pressure(
            preemptions=int(status["preemptions"]) - preemptions,
            refusals=self.refusals - refusals,
            pool_is_full=held_bytes > 0.9 * status["kv_capacity_bytes"],
            batch_slowdown=_batch_slowdown(service, samples),
        )
        return {
            **status,
            "now": now,
            "model": service.name,
            "about": f"{setup.weight_format} weights, {service.options.kv_cache} KV",
            "sampling": service.defaults.sampling,
            "trouble": service.cluster and service.cluster.trouble(),
            "maps": [
                _block_map(engine.scheduler.caches[0].pool) for engine in service.router.engines
            ],
            "answers": [[sample.ttft_s, sample.tpot_s] for sample in samples],
            "findings": list(map(asdict, diagnose(samples, pressure, setup, service.options))),
        }


def _batch_slowdown(service: Service, samples: list[Sample]) -> float:
    """Estimates how many times longer a decode step takes at the median batch size than at 1.

    The estimate leaves out reading the KV cache, which the diagnosis counts as a bandwidth limit.
    """
    batch_size = round(statistics.median(sample.running for sample in samples)) if samples else 1
    cost = service.router.engine.scheduler.cost
    return cost.ratio(StepSize(1, batch_size, batch_size), StepSize(1, 1, 1))


def _block_map(pool: BlockPool) -> Json:
    """Draws the KV pool as letters: f for free, u for in use, s for shared and c for cached.

    Only the part of the pool that has been touched is drawn. If that has more blocks than the map
    has cells, they are sampled at even steps.
    """
    shown = min(pool.size, _MAP_CELLS * math.ceil(max(pool.num_touched, 1) / _MAP_CELLS))
    step = math.ceil(shown / _MAP_CELLS)

    def letter(block: int) -> str:
        holders = pool.references.get(block, 0)
        if holders > 1:
            return "s"
        if holders == 1:
            return "u"
        return "c" if pool.is_cached(block) else "f"

    cells = "".join(map(letter, range(0, shown, step)))
    return {"cells": cells, "blocks_a_cell": step, "shown": shown, "blocks": pool.size}
