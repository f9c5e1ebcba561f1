"""The KV pool's memory. csrc/kernels/pages.h has the layout of a page."""

from collections.abc import Collection

from firstword.hardware import reserve
from firstword.ops import _native
from firstword.ops.interface import Bytes, Cache


def _formats(cache: Cache) -> tuple[_native.KVFormat, _native.KVFormat]:
    return _native.KVFormat[cache.key_format], _native.KVFormat[cache.value_format]


def native_pages(cache: Cache, array: Bytes) -> _native.Pages:
    return _native.Pages(array, cache.head_dim, *_formats(cache))


def _layer_bytes(cache: Cache) -> int:
    return cache.kv_heads * sum(_native.page_bytes(f, cache.head_dim) for f in _formats(cache))


def block_bytes(caches: Collection[Cache]) -> int:
    return sum(map(_layer_bytes, caches))


def block_stride(caches: Collection[Cache]) -> int:
    """At a multiple of 8 KiB, one head's pages would compete for the same few cache sets."""
    size = block_bytes(caches)
    return size + 4096 if size % 8192 == 0 and size > 1 << 16 else size


def allocate_pages(caches: Collection[Cache], blocks: int) -> dict[Cache, Bytes]:
    """[block, head, byte] for each layer.

    A block's layers lie together, so the memory that gets touched is that of the blocks in use.
    """
    rest = reserve(blocks * block_stride(caches)).reshape(blocks, -1)
    pages = {}
    for cache in caches:
        size = _layer_bytes(cache)
        pages[cache], rest = rest[:, :size].reshape(blocks, cache.kv_heads, -1), rest[:, size:]
    return pages
