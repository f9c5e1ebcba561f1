"""Builds the runners of an encoder, whose steps hold whole texts and which has no KV pool."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

from firstword import hardware
from firstword.config import EngineOptions
from firstword.devices.device import Device, Runner
from firstword.errors import OptionError
from firstword.graph.caches import cache_groups, members
from firstword.graph.graph import Graph
from firstword.graph.packed import packed_bytes
from firstword.graph.rewrites.encoding import with_one_layer_of_kv, with_pauses
from firstword.step import CacheGroup, blocks_for, most_passages
from firstword.worker.building import Setup, WeightSource
from firstword.worker.memory import require_room, room_for_pools
from firstword.worker.resources import Claim, resources
from firstword.worker.work import StepWork

log = logging.getLogger("firstword")

# A CPU needs seconds for a longer text, so that gets a runner which lets short steps pass it.
_SHORT_TEXT_ROWS = 512


@dataclass(frozen=True)
class BuiltEncoder:
    runner: Runner
    long_runner: Runner | None  # for the texts that are too long for the other
    setup: Setup


def build_encoder_runners(
    source: WeightSource,
    options: EngineOptions,
    *,
    usual_limit: int | None,
    meanwhile: Callable[[], None],
) -> BuiltEncoder:
    """Checks that an encoder fits, chooses its longest text, and compiles its runners.

    `usual_limit` is the model's default for that length. A long step pauses to call `meanwhile`.
    """
    owner = resources()
    device = owner.device(options)
    device.limits.check(source.graph, source.name)
    graph, available = with_one_layer_of_kv(source.graph), owner.unclaimed_bytes(device)
    # Asking for the real layouts starts the download, so a first check comes before it.
    require_room(source.name, packed_bytes(source.smallest_layouts), available, options)
    weight_bytes = packed_bytes(source.layouts)
    require_room(source.name, weight_bytes, available, options)

    limit = wanted = _wanted_limit(source, options, usual_limit, device)
    room = room_for_pools(available - weight_bytes)
    while limit > _SHORT_TEXT_ROWS and _working_bytes(device, graph, limit) > room:
        limit //= 2
    if limit < wanted:
        log.warning(
            "There is memory for texts of %d tokens, so that is the limit of %s, and not %d.",
            *(limit, source.name, wanted),
        )
    rows = _step_rows(device, limit)
    fixed_bytes = weight_bytes + _working_bytes(device, graph, limit)
    claim = Claim(owner, device, fixed_bytes, groups=[], assured=[], at_once=True)
    owner.hold(claim, device)
    try:
        weights = source.load()
        runners = [
            device.with_step_rows(count).compile(
                each, weights, scratch_groups(device, graph, count)
            )
            for count, each in zip(rows, (graph, with_pauses(graph, meanwhile)), strict=False)
        ]
    except BaseException:
        owner.release(claim)
        raise
    weakref.finalize(runners[0], owner.release, claim)
    setup = Setup(
        device=device.name,
        threads=options.threads or hardware.usable_cores(),
        step_rows=device.limits.step_rows,
        weight_format=source.weight_format,
        weight_bytes=weights.nbytes,
        parameters=graph.parameters,
        step=StepWork.of(source.graph, source.layouts, device),
        kv_bytes_per_token=0,
        groups=[],
        max_context=limit,
        fingerprint=source.fingerprint,
    )
    return BuiltEncoder(runners[0], runners[1] if runners[1:] else None, setup)


def _wanted_limit(
    source: WeightSource, options: EngineOptions, usual_limit: int | None, device: Device
) -> int:
    most = min(source.max_context, device.limits.text_rows)
    if options.max_context and options.max_context > most:
        raise OptionError(f"max-context is {options.max_context}, but the model's limit is {most}.")
    return options.max_context or min(usual_limit or most, most)


def _step_rows(device: Device, limit: int) -> list[int]:
    """Gives the rows of each runner's steps. A GPU has one, since two would not share weights."""
    if device.has_own_memory or limit <= _SHORT_TEXT_ROWS:
        return [max(limit, device.limits.step_rows)]
    return [_SHORT_TEXT_ROWS, limit]


def scratch_groups(device: Device, graph: Graph, rows: int) -> list[CacheGroup]:
    """Sizes the KV that lasts only for one step. Each text starts a block of its own."""
    blocks = blocks_for(rows) + most_passages(rows)
    return [
        replace(g, block_bytes=device.block_bytes(members(g, graph.caches)), num_blocks=blocks)
        for g in cache_groups(graph.caches)
    ]


def _working_bytes(device: Device, graph: Graph, limit: int) -> int:
    return sum(
        device.with_step_rows(rows).scratch_bytes(graph)
        + sum(group.nbytes for group in scratch_groups(device, graph, rows))
        for rows in _step_rows(device, limit)
    )
