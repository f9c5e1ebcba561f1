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
    # In latent attention one vector is both the key and the value, so it is stored only once.
    is_latent: bool = False
    # In an encoder a query sees as far ahead as back. A step must then hold whole sequences.
    bidirectional: bool = False
    # If this is not 0, the rows of an image see each other. A step must then hold so many at once.
    image_rows: int = 0

    @property
    def kind(self) -> CacheKind:
        return "window" if self.window else "full"

    @property
    def block_floats(self) -> int:
        """How many numbers a block holds for this layer, before any compression."""
        return (1 if self.is_latent else 2) * BLOCK_TOKENS * self.kv_heads * self.head_dim


class State:
    """A recurrent layer keeps a state of a fixed size for each sequence."""

    @property
    def kind(self) -> CacheKind:
        return "state"

    @property
    def window(self) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class Recurrence(State):
    """A Gated DeltaNet layer, which remembers its last inputs and a matrix for each head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # value heads cycle through the key heads, instead of sharing with neighbours
    filter: Filter
    rates: Vector  # log(decay) = rate * softplus(forgetting + bias)
    biases: Vector

    @property
    def block_floats(self) -> int:
        """How many numbers a state holds: the convolution's last inputs, and each head's matrix."""
        return self.filter.size + self.value_heads * self.key_dim * self.value_dim


@dataclass(frozen=True, kw_only=True)
class Convolution(State):
    """A causal convolution of at least two taps, which remembers its last inputs."""

    filter: Filter
    bias: Vector | None = None
    silu: bool = False  # the output goes through SiLU

    @property
    def block_floats(self) -> int:
        return (self.filter.taps - 1) * self.filter.rows


@dataclass(frozen=True, kw_only=True)
class StateSpace(State):
    """A Mamba-2 layer, which remembers a matrix for each head."""

    heads: int
    groups: int  # The neighbouring heads of a group share their B and C.
    head_dim: int
    state_dim: int
    rates: Vector  # log(decay) = rate * softplus(step + bias)
    biases: Vector
    skips: Vector  # how much of each head's input goes straight to its output

    @property
    def block_floats(self) -> int:
        return self.heads * self.state_dim * self.head_dim


LayerCache = KVCache | Recurrence | Convolution | StateSpace


def cache_groups(caches: Iterable[LayerCache]) -> list[CacheGroup]:
    """Lists the groups of these caches, still without sizes. Full attention's comes first."""
    groups = {CacheGroup(cache.kind, cache.window) for cache in caches}
    return sorted(groups, key=lambda group: (get_args(CacheKind).index(group.kind), group.window))


def members(group: CacheGroup, caches: Iterable[LayerCache]) -> list[LayerCache]:
    return [cache for cache in caches if (cache.kind, cache.window) == (group.kind, group.window)]


def group_index(groups: Sequence[CacheGroup], cache: LayerCache) -> int:
    return next(index for index, group in enumerate(groups) if members(group, [cache]))
