"""Memory and speed for a load on some hardware, from a model's shape."""

import math
from dataclasses import dataclass

from firstword.config import EngineOptions
from firstword.graph.ops.attention import Attention
from firstword.graph.ops.base import CacheOp
from firstword.graph.ops.rows import Activate, Add
from firstword.insight.estimate import SpeedEstimator
from firstword.insight.machines import Machine
from firstword.insight.shapes import Shape
from firstword.insight.speed import Work
from firstword.parallel.layout import RankLayout
from firstword.parallel.share import check_layout
from firstword.scheduling.cost import StepSize
from firstword.step import BLOCK_TOKENS, WINDOW_SLACK_TOKENS, blocks_for, chunk_rows
from firstword.worker.memory import room_for_pools

_GATHERS_A_LAYER = 4
_GATHER_S = {"memory": 8e-6, "network": 50e-6}
_NETWORK_BYTES_PER_S = 25e9 / 8


@dataclass(frozen=True)
class Demand:
    context: int  # tokens that each user may reach
    users: int
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Plan:
    parameters: int
    active_parameters: int  # that one token uses
    weight_bytes: int
    kv_bytes_per_token: int
    kv_bytes_per_user: int  # at the full context, recurrent state included
    kv_bytes_total: int
    kv_bytes_total_without_grouping: int
    state_bytes_per_user: int
    window_tokens: int
    memory_bytes: int  # of one replica
    users_that_fit: int
    decode_tokens_per_s_limit: float  # for one user: bandwidth over the weights that a step reads
    ttft_s: float  # of a prompt that arrives alone
    tpot_s: float  # with all users decoding
    latency_s: float
    output_tokens_per_s: float
    prefill_bound: str
    decode_bound: str
    bound: str


def latency_seconds(ttft_s: float, tpot_s: float, output_tokens: int) -> float:
    return ttft_s + (output_tokens - 1) * tpot_s


def make_plan(shape: Shape, demand: Demand, machine: Machine, options: EngineOptions) -> Plan:
    work, layout, graph = shape.work, RankLayout.of(options), shape.graph
    device, step_rows = shape.device, shape.device.limits.step_rows
    check_layout(graph, layout)
    # Each rank has a machine to itself, except that ranks divide the machines that were measured.
    hosts = len(options.hosts) or 1
    share = hosts / layout.size if machine.measured else 1
    limits = machine.limits.times(share * layout.tensor)
    users = -(-demand.users // options.replicas)

    def seconds(job: Work, rows: int) -> tuple[float, str]:
        """Gives a job's time and its bound: an estimate here, and the limit on other hardware."""
        size = job.size(rows)
        if not (machine.measured or job.decode or layout.stages > 1):  # at best, in one step
            size = size._replace(steps=1, context=job.tokens)
        working_s, bound = limits.least_seconds(work, size)
        if machine.measured:
            working_s = SpeedEstimator(shape, machine.measured, options).seconds(job, rows, limits)
        total_s = working_s + _communication_seconds(shape, layout, size, across_hosts=hosts > 1)
        # A prompt's steps follow each other through a pipeline's stages.
        return total_s * (size.steps + layout.stages - 1) / (size.steps * layout.stages), bound

    ttft_s, prefill_bound = seconds(
        Work(False, demand.prompt_tokens), chunk_rows(step_rows, layout.stages)
    )
    depth = demand.prompt_tokens + demand.output_tokens // 2
    tpot_s, decode_bound = seconds(Work(True, 1, -(-users // layout.stages), depth), step_rows)

    def held(tokens: int, window: int) -> int:
        return blocks_for(min(tokens, window + WINDOW_SLACK_TOKENS) if window else tokens)

    per_user = ungrouped = work.state_bytes
    query_widths = {op.cache: call.output.width for op, call in graph.calls_of(Attention)}
    for cache, width in query_widths.items():
        cache_bytes = held(demand.context, cache.window) * device.cache_bytes(cache)
        per_user += cache_bytes
        ungrouped += cache_bytes * (width // cache.head_dim // cache.kv_heads)
    memory = int(machine.memory_bytes * share * layout.replica_size)
    left = memory - shape.weight_bytes
    if machine.measured or device.has_own_memory:  # as the engine would size its pools
        left = room_for_pools(left - device.scratch_bytes(graph))
    if asked := options.kv_memory:
        pool_bytes = asked.amount
        if asked.in_tokens:  # every user then needs the tokens of a whole context
            pool_bytes = blocks_for(asked.amount) // blocks_for(demand.context) * per_user
        left = min(memory - shape.weight_bytes, pool_bytes)
    fitting = max(0, left // per_user) * options.replicas
    idle = sum(m.rows * m.columns for c in graph.calls for m in c.matrices[c.output.fanout :])
    return Plan(
        parameters=graph.parameters,
        active_parameters=graph.parameters - idle,
        weight_bytes=shape.weight_bytes,
        kv_bytes_per_token=sum(map(device.cache_bytes, query_widths)) // BLOCK_TOKENS,
        kv_bytes_per_user=per_user,
        kv_bytes_total=per_user * demand.users,
        kv_bytes_total_without_grouping=ungrouped * demand.users,
        state_bytes_per_user=work.state_bytes,
        window_tokens=work.window,
        memory_bytes=memory,
        users_that_fit=fitting,
        decode_tokens_per_s_limit=limits.bandwidth_bytes_per_s / work.matrix_bytes(),
        ttft_s=ttft_s,
        tpot_s=tpot_s,
        latency_s=latency_seconds(ttft_s, tpot_s, demand.output_tokens),
        output_tokens_per_s=demand.users / tpot_s,
        prefill_bound=prefill_bound,
        decode_bound=decode_bound,
        bound="memory" if fitting < demand.users else decode_bound,
    )


def _communication_seconds(
    shape: Shape, layout: RankLayout, size: StepSize, across_hosts: bool
) -> float:
    """Estimates the ranks' traffic: log2(ranks) rounds an all-gather, at 25 Gbit/s across hosts."""
    calls, width = shape.graph.calls, shape.model.embedding.columns
    rounds = _GATHERS_A_LAYER * shape.graph.num_layers * math.ceil(math.log2(layout.tensor))
    seconds = (
        size.steps
        * (rounds + layout.stages - 1)
        * _GATHER_S["network" if across_hosts else "memory"]
    )
    if not across_hosts:
        return seconds
    # A layer gathers what attention or its recurrence gives, its MLP's hidden row, and both sums.
    # A sigmoid only gates a row that is counted already.
    gathered = [
        call
        for call in calls
        if isinstance(call.op, CacheOp | Add)
        or (isinstance(call.op, Activate) and call.op.function != "sigmoid")
    ]
    floats = sum(c.output.width * c.output.fanout for c in gathered) * (1 - 1 / layout.tensor)
    floats = size.rows * (floats + width * (layout.stages - 1))
    floats += size.logit_rows * shape.model.vocab_size * (1 - 1 / layout.tensor)
    return seconds + 4 * floats / _NETWORK_BYTES_PER_S
