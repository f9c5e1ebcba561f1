"""Collects what the web page's engine view shows: counts and times, but nobody's text."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from weakref import WeakKeyDictionary

from firstword.request import Result
from firstword.server.json_text import Json
from firstword.server.monitor.diagnosis import Pressure, Sample, State, batch_size, diagnose
from firstword.service.base import BaseService
from firstword.service.submission import Progress, Submission

_RECENT_S, _RECENT_ANSWERS = 300, 120
_OLDEST_OPEN = 1024  # looking at more requests would hold up the event loop
_MAP_CELLS = 512


class _History:
    def __init__(self) -> None:
        # The keys are the requests that have not ended, oldest first. One whose reply never
        # begins is not reported as ended, so they are weak.
        self.open = WeakKeyDictionary[Submission, None]()
        self.refusals = 0  # requests that were turned away from a full queue
        # Each sample is kept with the totals of preemptions and refusals that preceded it.
        self.samples: deque[tuple[Sample, int, int]] = deque(maxlen=_RECENT_ANSWERS)
        self.totals_before = 0, 0


class Live:
    """Remembers each loaded model's latest answers, and describes them and its engine's state."""

    def __init__(self) -> None:
        self._histories = WeakKeyDictionary[BaseService, _History]()

    def _history(self, service: BaseService) -> _History:
        return self._histories.setdefault(service, _History())

    def count_refusal(self, service: BaseService | None) -> None:
        """A request that was turned away before it had a model counts for every model."""
        for history in [self._history(service)] if service else self._histories.values():
            history.refusals += 1

    def begin(self, service: BaseService, request: Submission) -> None:
        self._history(service).open[request] = None

    def end(
        self,
        service: BaseService,
        request: Submission,
        results: Iterable[Result],
        *,
        is_complete: bool,
    ) -> None:
        stats, history = service.stats(), self._history(service)
        history.open.pop(request, None)
        ended: list[tuple[State, Progress]] = [("finished", _progress_of(r)) for r in results]
        if request.abandoned and not is_complete:
            ended.append(("abandoned", request.abandoned))
        for state, progress in ended:
            sample = _sample(request, state, progress, running=1 + stats.largest_batch)
            history.samples.append((sample, *history.totals_before))
        history.totals_before = int(stats.totals["preemptions"]), history.refusals

    def snapshot(self, service: BaseService) -> Json:
        now, stats, setup = time.perf_counter(), service.stats(), service.setup
        status, history = stats.totals, self._history(service)
        recent = [e for e in history.samples if now - e[0].arrived_at - e[0].total_s < _RECENT_S]
        samples = [sample for sample, *_ in recent]
        for request in list(islice(history.open, _OLDEST_OPEN)):
            if progress := request.progress():
                samples.append(_sample(request, "open", progress, max(1, stats.largest_batch)))
        preemptions, refusals = recent[0][1:] if recent else history.totals_before
        held_bytes = status["kv_used_bytes"] + status["kv_cached_bytes"]
        pressure = Pressure(
            preemptions=int(status["preemptions"]) - preemptions,
            refusals=history.refusals - refusals,
            pool_is_full=held_bytes > 0.9 * status["kv_capacity_bytes"],
            batch_slowdown=stats.batch_slowdown(batch_size(samples, service.options.replicas)),
        )
        return {
            **status,
            "now": now,
            "model": service.name,
            "about": f"{setup.weight_format} weights, {service.options.kv_cache} KV",
            "sampling": service.sampling_defaults,
            "trouble": stats.trouble,
            "maps": list(map(asdict, stats.block_maps(_MAP_CELLS))),
            "prefill_replicas": service.options.prefill_replicas,  # the last maps are theirs
            "answers": [[s.ttft_s, s.tpot_s] for s in samples if s.state == "finished"],
            "findings": list(map(asdict, diagnose(samples, pressure, setup, service.options))),
        }


def _progress_of(result: Result) -> Progress:
    prompt, output = len(result.prompt_token_ids), len(result.token_ids)
    return Progress(result.timings, prompt, result.cached_tokens, output)


def _sample(request: Submission, state: State, progress: Progress, running: int) -> Sample:
    timings = progress.timings
    return Sample(
        state=state,
        arrived_at=request.arrived_at,
        queue_s=timings.queue_s,
        ttft_s=timings.ttft_s,
        tpot_s=timings.tpot_s if progress.output_tokens > 1 else None,
        total_s=timings.total_s,
        prompt_tokens=progress.prompt_tokens,
        cached_tokens=progress.cached_tokens,
        output_tokens=progress.output_tokens,
        running=running,
    )
