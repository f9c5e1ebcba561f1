"""Descriptions of what a layer remembers of a sequence between steps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from firstword.graph.weights import Filter, Vector
from firstword.step import BLOCK_TOKENS, CacheGroup, CacheKind


@dataclass(frozen=True)
class KVCache:
    """The keys and values of one layer. Later layers may read them too."""

    layer: int
    kv_heads: int
    head_dim: int
    key_format: str = "f16"
    value_format: str = "f16"
    window: int = 0  # the positions that a query sees, its own included; 0 for all

    @property
    def kind(self) -> CacheKind:
        return "window" if self.window else "full"

    @property
    def block_floats(self) -> int:
        """How many numbers a block holds for this layer, before any compression."""
        return 2 * BLOCK_TOKENS * self.kv_heads * self.head_dim


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A Gated DeltaNet layer, which keeps a state of a fixed size for each sequence."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # value heads cycle through the key heads, instead of sharing with neighbours
    filter: Filter
    rates: Vector  # log(decay) = rate * softplus(forgetting + bias)
    biases: Vector

    @property
    def kind(self) -> CacheKind:
        return "state"

    @property
    def window(self) -> int:
        return 0

    @property
    def block_floats(self) -> int:
        """How many numbers a state holds: the convolution's last inputs, and each head's matrix."""
        return self.filter.size + self.value_heads * self.key_dim * self.value_dim


LayerCache = KVCache | Recurrence


def cache_groups(caches: Iterable[LayerCache]) -> list[CacheGroup]:
    """The groups that these caches fall into, still without sizes. A full group comes first."""
    groups = {CacheGroup(cache.kind, cache.window) for cache in caches}
    return sorted(groups, key=lambda group: (get_args(CacheKind).index(group.kind), group.window))


def members(group: CacheGroup, caches: Iterable[LayerCache]) -> list[LayerCache]:
    return [cache for cache in caches if (cache.kind, cache.window) == (group.kind, group.window)]


def group_index(groups: Sequence[CacheGroup], cache: LayerCache) -> int:
    return next(index for index, group in enumerate(groups) if members(group, [cache]))
