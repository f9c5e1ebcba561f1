"""Builds a runner from a model and its weights. Every caller gets its runner here."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from firstword import hardware
from firstword.config import EngineOptions
from firstword.devices.device import Runner
from firstword.graph.caches import KVCache, cache_groups, members
from firstword.graph.graph import Graph
from firstword.graph.ops.adapters import Adapt
from firstword.graph.ops.control import Given
from firstword.graph.packed import Weights, layouts_in, packed_bytes
from firstword.graph.rewrites.kv_compression import HeadStatistics, needs_statistics, with_kv_format
from firstword.graph.weights import Matrix
from firstword.step import BLOCK_TOKENS, IMAGE_VECTORS, CacheGroup
from firstword.worker.fingerprint import Fingerprint
from firstword.worker.memory import blocks_for_one_sequence, require_room, size_groups
from firstword.worker.resources import Claim, may_replace_others, resources
from firstword.worker.work import StepWork

# A step that must hold all of an image's rows has this many more, for other sequences.
_ROWS_BESIDE_AN_IMAGE = 64
# A pool of the default size leaves up to this much for a tower, whose files are not read yet.
_TOWER_BYTES = 1536 << 20


class WeightSource(Protocol):
    """A model's graph and its weights. Nothing is downloaded or read until it is asked for."""

    name: str
    graph: Graph
    max_context: int

    @property
    def weight_format(self) -> str: ...

    @property
    def smallest_layouts(self) -> Mapping[Matrix, str]:
        """The smallest layouts that the weights could turn out to have, from the config alone."""

    @property
    def layouts(self) -> Mapping[Matrix, str]:
        """Each matrix's real layout. If the files contradict the config, this replaces `graph`."""

    @property
    def fingerprint(self) -> Fingerprint: ...

    def load(self) -> Weights: ...

    def head_statistics(self, weights: Weights) -> Mapping[KVCache, HeadStatistics]: ...


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What was decided while loading. It describes the whole model, even on a rank."""

    device: str
    threads: int
    step_rows: int
    weight_format: str
    weight_bytes: int
    parameters: int
    step: StepWork
    kv_bytes_per_token: int
    groups: list[CacheGroup]
    max_context: int
    fingerprint: Fingerprint

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Setup":
        """Undoes `dataclasses.asdict`."""
        groups = [CacheGroup(**group) for group in fields["groups"]]
        step, fingerprint = StepWork(**fields["step"]), Fingerprint(**fields["fingerprint"])
        nested: dict[str, Any] = {"step": step, "groups": groups, "fingerprint": fingerprint}
        return cls(**fields | nested)


@dataclass(frozen=True, kw_only=True)
class RankContext:
    """Lets a rank size its pools as the others do, since they share one numbering of blocks."""

    ranks_on_host: int
    greatest: Callable[[Iterable[int]], list[int]]  # gives each value's maximum over all ranks
    earlier: Setup | None  # after a restart, the pools must stay as the scheduler knows them


@dataclass(frozen=True)
class BuiltRunner:
    runner: Runner
    setup: Setup
    own_weight_bytes: int  # on a rank, only those of its share
    # A scheduler asks this before it touches more blocks. It is None if all are claimed already.
    grant: Callable[[int, int], int] | None


def build_runner(
    source: WeightSource,
    options: EngineOptions,
    rewrite: Callable[[Graph], Graph] | None = None,
    rank: RankContext | None = None,
) -> BuiltRunner:
    """Checks that the model fits, sizes its caches, loads its weights and compiles its graph.

    `rewrite` is applied to the graph last. A rank uses it to cut out its own share.
    """
    owner, rewrite = resources(), rewrite or (lambda graph: graph)
    device = owner.device(options)
    device.limits.check(source.graph, source.name)
    if (rows := source.graph.image_rows + _ROWS_BESIDE_AN_IMAGE) > device.limits.step_rows:
        device = device.with_step_rows(rows)
    whole = with_kv_format(source.graph, options.kv_cache, {})
    graph, step_rows = rewrite(whole), device.limits.step_rows

    adapter_bytes = sum(op.nbytes for op, _ in graph.calls_of(Adapt))
    scratch_bytes = device.scratch_bytes(graph) + adapter_bytes
    available = owner.unclaimed_bytes(device)
    if options.kv_memory and not may_replace_others():
        # The user has chosen, perhaps to replace a model that is still open.
        available = device.free_bytes()
    if rank and not device.has_own_memory:
        available //= rank.ranks_on_host
    who = f"Each rank of {source.name}" if rank else source.name
    # Asking for the real layouts starts the download, so a first check comes before it.
    least_bytes = packed_bytes(layouts_in(graph, source.smallest_layouts))
    require_room(who, least_bytes + scratch_bytes, available, options)
    from_config, layouts = source.graph, source.layouts
    if source.graph is not from_config:
        return build_runner(source, options, rewrite, rank)
    weight_bytes = packed_bytes(layouts_in(graph, layouts))
    require_room(who, weight_bytes + scratch_bytes, available, options)
    left = available - scratch_bytes - weight_bytes

    if not options.kv_memory and any(op.name == IMAGE_VECTORS for op, _ in whole.calls_of(Given)):
        left -= min(left // 4, _TOWER_BYTES)
    groups = cache_groups(whole.caches)
    sizes = [device.block_bytes(members(group, graph.caches)) for group in groups]
    if rank:  # the rank with the largest blocks and the one with the least memory decide for all
        *sizes, shortfall = rank.greatest([*sizes, -left])
        left = -shortfall
    if rank and rank.earlier:
        groups, max_context = rank.earlier.groups, rank.earlier.max_context
    else:
        groups, max_context = size_groups(
            [replace(group, block_bytes=size) for group, size in zip(groups, sizes, strict=True)],
            options,
            model=source.name,
            model_context=source.max_context,
            step_rows=step_rows,
            left=left,
            has_company=may_replace_others(),
        )

    fixed_bytes = weight_bytes + scratch_bytes
    assured = [blocks_for_one_sequence(group, max_context, step_rows) for group in groups]
    at_once = bool(options.kv_memory) or device.has_own_memory
    claim = Claim(owner, device, fixed_bytes, groups, assured, at_once=at_once)
    owner.hold(claim, device)
    try:
        weights = source.load()
        if needs_statistics(options.kv_cache):
            statistics = source.head_statistics(weights)
            graph = rewrite(with_kv_format(source.graph, options.kv_cache, statistics))
        own = weights
        if rank:
            own = weights.view_for(graph) if device.has_own_memory else weights.copy_for(graph)
        runner = device.compile(graph, own, groups)
    except BaseException:
        owner.release(claim)
        raise
    weakref.finalize(runner, owner.release, claim)

    kv_bytes = sum(device.cache_bytes(cache) for cache in whole.caches if cache.kind != "state")
    setup = Setup(
        device=device.name,
        threads=options.threads or hardware.usable_cores(),
        step_rows=step_rows,
        weight_format=source.weight_format,
        weight_bytes=weights.nbytes,
        parameters=whole.parameters,
        step=StepWork.of(whole, source.layouts, device),
        kv_bytes_per_token=kv_bytes // BLOCK_TOKENS,
        groups=groups,
        max_context=max_context,
        fingerprint=source.fingerprint,
    )
    return BuiltRunner(runner, setup, weight_bytes, grant=None if at_once else claim.grant)
