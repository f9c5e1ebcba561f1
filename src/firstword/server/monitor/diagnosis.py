"""Says in plain words why recent answers were slow, and what would help."""

import statistics
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from firstword.config import EngineOptions
from firstword.hardware import format_bytes
from firstword.service.remedies import has_large_weights, has_spare_cores, smaller_kv
from firstword.step import BLOCK_TOKENS
from firstword.worker.building import Setup

SLOW_START_S, SLOW_TOKEN_S = 1.0, 0.05
_FULL_POOL = 0.9  # a pool that limits admission is still not quite full between two requests
_SLOW_START, _SLOW_STREAM, _COLLAPSE = "Slow to start", "Slow to stream", "Collapsing under load"

State = Literal["finished", "open", "abandoned"]


@dataclass(frozen=True)
class Sample:
    """An answer without its text. An unfinished one has the times that it has taken so far."""

    state: State
    arrived_at: float  # by time.perf_counter()
    queue_s: float
    ttft_s: float
    tpot_s: float | None  # an answer needs two tokens to have one
    total_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    running: int  # how many answers were running when it was sampled, including this one

    @property
    def is_unanswered(self) -> bool:
        """Whether it is still waiting for its first token, or its client left before that."""
        return self.state != "finished" and not self.output_tokens


@dataclass(frozen=True)
class Pressure:
    """Signs of overload during the period that the samples cover."""

    preemptions: int
    refusals: int
    pool_is_full: bool  # nearly every KV block is in use or cached
    batch_slowdown: float  # a decode step's time at the median batch size, over that at size 1


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    cause: str
    remedy: str


def diagnose(
    samples: Sequence[Sample], pressure: Pressure, setup: Setup, options: EngineOptions
) -> list[Finding]:
    # A request that has only just arrived says nothing yet.
    samples = [s for s in samples if not s.is_unanswered or s.ttft_s > SLOW_START_S]
    if not samples:
        return []
    diagnosis = _Diagnosis(samples, pressure, setup, options)
    return list(diagnosis.problems()) or [diagnosis.good_health()]


def batch_size(samples: Sequence[Sample], replicas: int) -> int:
    """Estimates how many answers usually share a replica's steps.

    Answers that end in the same step find nobody running, so those that overlap are counted too.
    """
    begun = [s for s in samples if s.total_s > s.queue_s]
    starts = sorted(s.arrived_at + s.queue_s for s in begun)
    ends = sorted(s.arrived_at + s.total_s for s in begun)

    def running_beside(sample: Sample) -> float:
        middle = sample.arrived_at + (sample.queue_s + sample.total_s) / 2
        return max(sample.running, (bisect(starts, middle) - bisect(ends, middle)) / replicas)

    return round(_median(begun, running_beside)) if begun else 1


class _Diagnosis:
    def __init__(
        self, samples: Sequence[Sample], pressure: Pressure, setup: Setup, options: EngineOptions
    ) -> None:
        self.samples, self.pressure, self.setup, self.options = samples, pressure, setup, options
        self.running = batch_size(samples, options.replicas)
        self.ttft_s = _median(samples, lambda s: s.ttft_s)
        tpots_s = [s.tpot_s for s in samples if s.tpot_s is not None]
        self.tpot_s = statistics.median(tpots_s) if tpots_s else None

    def problems(self) -> Iterator[Finding]:
        pressure = self.pressure
        if pressure.preemptions:
            times = _counted(pressure.preemptions, "time", "times")
            cause = f"The KV pool ran out {times}, and answers were computed again."
            yield Finding("preemption", _COLLAPSE, cause, self._larger_pool())
        if pressure.refusals:
            requests = _counted(pressure.refusals, "request was", "requests were")
            remedy = "Let more wait with a higher --max-queue or --request-memory, or serve them "
            remedy += f"sooner with {self._more_compute('--replicas')}."
            yield Finding("refusals", _COLLAPSE, f"{requests} turned away.", remedy)
        # Earlier answers that were quick must not hide those who get none now.
        unanswered = [s for s in self.samples if s.is_unanswered]
        if late := self.samples if self.ttft_s > SLOW_START_S else unanswered:
            kind, cause, remedy = self._slow_start(late)
            yield Finding(kind, _SLOW_START, _describe_unanswered(unanswered) + cause, remedy)
        if self.tpot_s and self.tpot_s > SLOW_TOKEN_S:
            yield self._slow_stream(self.tpot_s)

    def good_health(self) -> Finding:
        cause = f"Answers start in {_duration(self.ttft_s)}"
        cause += f", and a token takes {_duration(self.tpot_s)}." if self.tpot_s else "."
        if left := sum(s.state == "abandoned" for s in self.samples):
            cause += f" {_counted(left, 'client', 'clients')} left in the middle of an answer."
        return Finding("well", "Running well", cause, "")

    def _slow_start(self, late: Sequence[Sample]) -> tuple[str, str, str]:
        """Returns the finding's kind, cause and remedy."""
        queue_s, ttft_s = _median(late, lambda s: s.queue_s), _median(late, lambda s: s.ttft_s)
        is_queued = queue_s > ttft_s / 2
        some = late[:: 1 + len(late) // 8]  # each is compared with every sample
        if is_queued and _median(some, self._pool_share_wanted) > _FULL_POOL:
            cause = f"Requests wait {_duration(queue_s)} for room in the KV pool."
            return "pool", cause, self._larger_pool()
        if self._target_holds_prompts_back():
            cause = f"Answers take {_duration(ttft_s)} to start, since steps are kept short for "
            cause += "those that are streaming."
            return "step target", cause, "Raise --tpot-target, or leave it out."
        if is_queued:
            cause = f"Requests wait {_duration(queue_s)} before their prompt is begun, behind "
            cause += "others or while they are tokenized and their grammars compiled."
            return "queue", cause, f"Serve them sooner with {self._more_compute('--replicas')}."
        hits = sum(s.cached_tokens for s in late) / sum(s.prompt_tokens for s in late)
        cause = (
            f"Prompts have {_median(late, lambda s: s.prompt_tokens):,.0f} tokens and take "
            f"{_duration(ttft_s)}; {hits:.0%} of their tokens were found in the prefix cache."
        )
        if not self.options.prefix_cache:
            return "missed prefixes", cause, "Leave out --no-prefix-cache."
        if hits < 0.25 and self.pressure.pool_is_full:
            on_disk = "" if self.options.disk_cache else ", or keep them with --disk-cache 20GiB"
            remedy = f"The pool is too small to keep earlier prompts. Raise --kv-memory{on_disk}."
            return "missed prefixes", cause, remedy
        remedy = (
            "Put what prompts have in common first, and what changes, such as the time, last. "
            f"Compute the rest sooner with {self._more_compute('--tensor-parallel')}."
        )
        return "long prompts", cause, remedy

    def _pool_share_wanted(self, waiter: Sample) -> float:
        """Adds the share of the pool that a request needs to what others held while it waited.

        What they held is a mean over the wait. A prefix hit of the usual length is taken to be
        one that all share, so it counts only for the request itself.
        """
        admitted_at, held = waiter.arrived_at + waiter.queue_s, 0.0
        hits = [s.cached_tokens for s in self.samples if s.total_s > s.queue_s]
        usual_hit = statistics.median_low(hits or [0])
        for other in self.samples:
            start = max(waiter.arrived_at, other.arrived_at + other.queue_s)
            end = min(admitted_at, other.arrived_at + other.total_s)
            if end > start:
                share = self._pool_share(other, shared_tokens=min(usual_hit, other.cached_tokens))
                held += share * (end - start) / waiter.queue_s
        return self._pool_share(waiter) + held / self.options.replicas

    def _pool_share(self, sample: Sample, shared_tokens: int = 0) -> float:
        """Returns the largest share that an answer's own blocks take of a replica's pools."""
        tokens = sample.prompt_tokens - shared_tokens + sample.output_tokens
        shares = []
        for group in self.setup.groups:
            kept = min(tokens, group.window or tokens)
            blocks = 1 if group.kind == "state" else -(-kept // BLOCK_TOKENS)
            shares.append(blocks / group.num_blocks)
        return max(shares, default=0)

    def _target_holds_prompts_back(self) -> bool:
        """The target applies only beside streaming answers, and to steps that would exceed it."""
        begun = [s for s in self.samples if s.ttft_s > s.queue_s]
        if not (self.options.tpot_target and begun and self.tpot_s and self.running > 1):
            return False
        row_s = _median(
            begun, lambda s: (s.ttft_s - s.queue_s) / (s.prompt_tokens - s.cached_tokens)
        )
        return row_s * self.setup.step_rows > self.options.tpot_target / 1000

    def _slow_stream(self, tpot_s: float) -> Finding:
        if self.pressure.batch_slowdown > 2:
            limit = "cores are" if self.options.gpu_index is None else "GPU is"
            cause = (
                f"With {self.running} answers at once, a step takes "
                f"{self.pressure.batch_slowdown:.1f} times as long as for one: "
                f"the {limit} the limit."
            )
            remedy = f"Spread them over {self._more_compute('--replicas')}."
            return Finding("compute", _COLLAPSE, cause, remedy)
        step = self.setup.step
        tokens = _median(self.samples, lambda s: s.prompt_tokens + s.output_tokens)
        weight_bytes, kv_bytes = (
            step.matrix_bytes(self.running),
            self.running * tokens * step.kv_bytes,
        )
        cause = (
            f"Each step reads {format_bytes(round(weight_bytes))} of weights and "
            f"{format_bytes(round(kv_bytes))} of KV from memory, and a token takes "
            f"{_duration(tpot_s)}."
        )
        if kv_bytes > weight_bytes / 2 and (flag := smaller_kv(self.options)):
            return Finding("kv size", _SLOW_STREAM, cause, f"Shrink the KV with {flag}.")
        remedies = []
        if has_large_weights(self.setup):
            remedies.append("Shrink the weights with --weights q4.")
        if self.options.draft in ("off", "lookup"):
            remedies.append(
                "Get more tokens from each read with --draft and a small model of this family."
            )
        remedy = (
            " ".join(remedies) or f"Read faster with {self._more_compute('--tensor-parallel')}."
        )
        return Finding("bandwidth", _SLOW_STREAM, cause, remedy)

    def _larger_pool(self) -> str:
        # A pool that is sized in tokens holds no more of them in a smaller format.
        size = self.options.kv_memory
        flag = None if size and size.in_tokens else smaller_kv(self.options)
        return "Raise --kv-memory" + (f", or fit more tokens with {flag}." if flag else ".")

    def _more_compute(self, parallel_flag: str) -> str:
        if has_spare_cores(self.setup, self.options):
            return "more --threads"
        if self.options.gpu_index is None:
            return f"more machines, by --hosts and {parallel_flag}"
        return f"more GPUs, by {parallel_flag}"


def _describe_unanswered(samples: Sequence[Sample]) -> str:
    sentences = ""
    if waiting := sum(s.state == "open" for s in samples):
        sentences += (
            f"{_counted(waiting, 'request is', 'requests are')} waiting for a first token. "
        )
    if left := len(samples) - waiting:
        sentences += f"{_counted(left, 'client', 'clients')} gave up waiting. "
    return sentences


def _median(samples: Sequence[Sample], figure: Callable[[Sample], float]) -> float:
    return statistics.median(map(figure, samples))


def _counted(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"


def _duration(seconds: float) -> str:
    """The space does not break, so that a line never ends between the number and its unit."""
    if seconds >= 1:
        return f"{seconds:.1f}\N{NO-BREAK SPACE}s"
    return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f}\N{NO-BREAK SPACE}ms"
