"""The pools' memory. csrc/kernels/pages.h and delta_net.h have the layouts."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from firstword.hardware import reserve
from firstword.ops import _native
from firstword.ops.interface import Bytes, Cache, Floats, Recurrence
from firstword.step import Pools


def _formats(cache: Cache) -> tuple[_native.KVFormat, _native.KVFormat]:
    return _native.KVFormat[cache.key_format], _native.KVFormat[cache.value_format]


def native_pages(cache: Cache, array: Bytes) -> _native.Pages:
    return _native.Pages(array, cache.head_dim, *_formats(cache), cache.window)


def _layer_bytes(cache: Cache) -> int:
    return cache.kv_heads * sum(_native.page_bytes(f, cache.head_dim) for f in _formats(cache))


def block_bytes(caches: Collection[Cache]) -> int:
    return sum(map(_layer_bytes, caches))


def block_stride(caches: Collection[Cache]) -> int:
    """At a multiple of 8 KiB, one head's pages would compete for the same few cache sets."""
    size = block_bytes(caches)
    return size + 4096 if size % 8192 == 0 and size > 1 << 16 else size


def _pool(count: int, stride: int) -> Bytes:
    return reserve(count * stride).reshape(count, stride)


def allocate_pages(caches: Collection[Cache], blocks: int) -> dict[Cache, Bytes]:
    return _as_pages(caches, _pool(blocks, block_stride(caches)))


def _as_pages(caches: Collection[Cache], rest: Bytes) -> dict[Cache, Bytes]:
    """[block, head, byte] for each layer.

    A block's layers lie together, so the memory that gets touched is that of the blocks in use.
    """
    pages = {}
    for cache in caches:
        size = _layer_bytes(cache)
        pages[cache], rest = rest[:, :size].reshape(len(rest), cache.kv_heads, -1), rest[:, size:]
    return pages


def _state_shape(layer: Recurrence) -> tuple[int, int]:
    floats = _native.state_floats(layer.key_dim, layer.value_dim, layer.filter.taps)
    return layer.value_heads, floats


def slot_bytes(layers: Collection[Recurrence]) -> int:
    return sum(4 * heads * floats for heads, floats in map(_state_shape, layers))


def allocate_states(layers: Collection[Recurrence], slots: int) -> dict[Recurrence, Floats]:
    return _as_states(layers, _pool(slots, slot_bytes(layers)))


def _as_states(layers: Collection[Recurrence], rest: Bytes) -> dict[Recurrence, Floats]:
    """[slot, head, number] for each layer. A slot's layers lie together, as a block's do."""
    states = {}
    for layer in layers:
        own, rest = np.split(rest, [slot_bytes([layer])], axis=1)
        states[layer] = own.view(np.float32).reshape(len(own), *_state_shape(layer))
    return states


class Memory(NamedTuple):
    pages: dict[Cache, Bytes]
    states: dict[Recurrence, Floats]
    pools: tuple[Bytes, Bytes]  # the same as [block, byte]: full layers, then windows or states


def by_reach(caches: Collection[Cache]) -> tuple[list[Cache], list[Cache]]:
    """Those that keep every position, and those that keep a window."""
    return [c for c in caches if not c.window], [c for c in caches if c.window]


def allocate(caches: Collection[Cache], layers: Collection[Recurrence], pools: Pools) -> Memory:
    full, windowed = by_reach(caches)
    first = _pool(pools.blocks, block_stride(full))
    second = _pool(pools.window_blocks or pools.slots, block_stride(windowed) or slot_bytes(layers))
    pages = _as_pages(full, first) | _as_pages(windowed, second)
    return Memory(pages, _as_states(layers, second), (first, second))
