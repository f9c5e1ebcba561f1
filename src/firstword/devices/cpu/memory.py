"""The memory of the cache groups. csrc/kernels/pages.h and delta_net.h have a layer's bytes.

A block's layers lie together, so the memory that gets touched is that of the blocks in use, and a
whole block is one run of bytes.
"""

from collections.abc import Sequence

from firstword.arrays import Bytes
from firstword.devices.cpu import _native
from firstword.graph.caches import KVCache, LayerCache
from firstword.hardware import reserve


def cache_bytes(cache: LayerCache) -> int:
    if isinstance(cache, KVCache):
        formats = cache.key_format, cache.value_format
        return cache.kv_heads * sum(_native.page_bytes(each, cache.head_dim) for each in formats)
    floats = _native.state_floats(cache.key_dim, cache.value_dim, cache.filter.taps)
    return 4 * cache.value_heads * floats


def key_page_bytes(cache: KVCache) -> int:
    return _native.page_bytes(cache.key_format, cache.head_dim)


def block_stride(caches: Sequence[LayerCache]) -> int:
    """At a multiple of 8 KiB, one head's pages would compete for the same few sets of the L2."""
    size = sum(map(cache_bytes, caches))
    needs_padding = size % 8192 == 0 and size > 1 << 16 and isinstance(caches[0], KVCache)
    return size + 4096 if needs_padding else size


def allocate_blocks(caches: Sequence[LayerCache], count: int) -> Bytes:
    """Reserves a pool as [block, byte]. Any padding lies between the rows, and not in them."""
    stride = block_stride(caches)
    return reserve(count * stride).reshape(count, stride)[:, : sum(map(cache_bytes, caches))]


def by_layer(caches: Sequence[LayerCache], pool: Bytes) -> dict[LayerCache, Bytes]:
    """Gives each layer's view of the pool, as [block, byte]."""
    views = {}
    for cache in caches:
        size = cache_bytes(cache)
        views[cache], pool = pool[:, :size], pool[:, size:]
    return views
