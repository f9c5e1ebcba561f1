"""Says in plain words why recent answers were slow, and what would help."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from firstword.config import EngineOptions
from firstword.worker.building import Setup

SLOW_START_S, SLOW_TOKEN_S = 1.0, 0.05


@dataclass(frozen=True)
class Sample:
    """A finished answer, without its text, and the server's state at that moment."""

    at: float  # when it finished, by time.monotonic()
    queue_s: float
    ttft_s: float
    tpot_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    running: int  # how many answers were running, including this one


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
    if not samples:
        return []

    def median(figure: Callable[[Sample], float]) -> float:
        return statistics.median(map(figure, samples))

    running, tpot_s = median(lambda s: s.running), median(lambda s: s.tpot_s)
    smaller_kv = "--kv-cache q8" if options.kv_cache == "f16" else "--kv-cache turbo4"
    on_gpu, found = options.gpu_index is not None, []
    if pressure.preemptions:
        cause = (
            f"The KV pool ran out {pressure.preemptions} times, and answers were computed again."
        )
        remedy = f"Raise --kv-memory, or fit more tokens with {smaller_kv}."
        found.append(Finding("preemption", "Collapsing under load", cause, remedy))
    compute_bound = tpot_s > SLOW_TOKEN_S and pressure.batch_slowdown > 2
    if compute_bound or pressure.refusals:
        cause = (
            f"With {running:.0f} answers at once, a step takes {pressure.batch_slowdown:.1f} times "
            f"as long as for one: the {'GPU is' if on_gpu else 'cores are'} the limit."
        )
        if pressure.refusals:
            refused = f"{pressure.refusals} requests were turned away from a full queue."
            cause = f"{refused} {cause}" if compute_bound else refused
        more = "GPUs" if on_gpu else "--threads, or hosts"
        limits = "--max-queue and --request-memory set how much may wait."
        remedy = f"Add {more} with --replicas. {limits}"
        found.append(Finding("compute", "Collapsing under load", cause, remedy))
    if median(lambda s: s.ttft_s) > SLOW_START_S:
        found.append(_slow_start(samples, median, pressure, options))
    if tpot_s > SLOW_TOKEN_S and not compute_bound:
        weights = setup.step.matrix_bytes(running)
        kv = running * median(lambda s: s.prompt_tokens + s.output_tokens) * setup.step.kv_bytes
        cause = (
            f"Each step reads {weights / 1e9:.1f} GB of weights and {kv / 1e9:.1f} GB of KV from "
            f"memory, and a token takes {tpot_s * 1000:.0f} ms."
        )
        if kv > weights / 2:
            found.append(
                Finding("kv size", "Slow to stream", cause, f"Shrink the KV with {smaller_kv}.")
            )
        else:
            is_small = 8 * setup.weight_bytes < 7 * setup.parameters  # under 7 bits a weight
            remedy = "Get more tokens from each read with --draft and a small model of this family"
            remedy += "." if is_small else ", or halve the weights with --weights q4."
            found.append(Finding("bandwidth", "Slow to stream", cause, remedy))
    if not found:
        cause = (
            f"Answers start in {median(lambda s: s.ttft_s) * 1000:.0f} ms, and a token takes "
            f"{tpot_s * 1000:.0f} ms."
        )
        found.append(Finding("well", "Running well", cause, ""))
    return found


def _slow_start(
    samples: Sequence[Sample],
    median: Callable[[Callable[[Sample], float]], float],
    pressure: Pressure,
    options: EngineOptions,
) -> Finding:
    queue_s, ttft_s, title = (
        median(lambda s: s.queue_s),
        median(lambda s: s.ttft_s),
        "Slow to start",
    )
    if queue_s > ttft_s / 2:
        cause = f"Requests wait {queue_s:.1f} s behind others before their prompt is begun."
        remedy = "Give prompts more of each step with a higher --tpot-target, or add --replicas."
        return Finding("queue", title, cause, remedy)
    hits = sum(s.cached_tokens for s in samples) / sum(s.prompt_tokens for s in samples)
    cause = (
        f"Prompts have {median(lambda s: s.prompt_tokens):,.0f} tokens and take {ttft_s:.1f} s; "
        f"{hits:.0%} of their tokens were found in the prefix cache."
    )
    if not options.prefix_cache:
        return Finding("missed prefixes", title, cause, "Leave out --no-prefix-cache.")
    if hits < 0.25 and pressure.pool_is_full:
        remedy = "The pool is too small to keep earlier prompts. Raise --kv-memory"
        remedy += "." if options.disk_cache else ", or keep them on disk with --disk-cache 20GiB."
        return Finding("missed prefixes", title, cause, remedy)
    more = "--threads or" if options.gpu_index is None else "GPUs with"
    remedy = (
        "Put what prompts have in common first, and what changes, such as the time, last. "
        f"More {more} --prefill-replicas compute the rest sooner."
    )
    return Finding("long prompts", title, cause, remedy)
