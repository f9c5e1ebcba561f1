"""The memory of the cache groups. The kernels' headers describe a layer's bytes.

A block's layers lie together, so the memory that gets touched is that of the blocks in use, and a
whole block is one run of bytes.
"""

import math
from collections.abc import Sequence

from firstword.arrays import Bytes
from firstword.devices.cpu import _native
from firstword.graph.caches import Convolution, KVCache, LayerCache, Recurrence, StateSpace
from firstword.hardware import reserve


def cache_bytes(cache: LayerCache) -> int:
    if not isinstance(cache, KVCache):
        return 4 * math.prod(state_shape(cache))
    value_bytes = 0 if cache.is_latent else _native.page_bytes(cache.value_format, cache.head_dim)
    return cache.kv_heads * (key_page_bytes(cache) + value_bytes)


def state_shape(layer: Recurrence | Convolution | StateSpace) -> tuple[int, int]:
    """Gives the number of a state's parts, which are heads or remembered rows, and their floats."""

    def padded(count: int) -> int:
        return -(-count // _native.LANES) * _native.LANES

    match layer:
        case Recurrence():
            sizes = layer.key_dim, layer.value_dim, layer.filter.taps
            return layer.value_heads, _native.state_floats(*sizes)
        case Convolution():
            return layer.filter.taps - 1, padded(layer.filter.rows)
        case StateSpace():
            return layer.heads, padded(layer.head_dim) * layer.state_dim


def key_page_bytes(cache: KVCache) -> int:
    return _native.page_bytes(cache.key_format, cache.head_dim)


def block_stride(caches: Sequence[LayerCache]) -> int:
    """The bytes from one block to the next.

    At a multiple of 8 KiB, one head's pages would compete for the same few sets of the L2 cache.
    """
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
