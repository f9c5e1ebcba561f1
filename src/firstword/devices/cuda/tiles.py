"""Chooses how much work a block of each kernel takes. No choice here can change a result.

The shapes were tuned on an H100. Other GPUs get the same ones, as far as their shared memory goes.
"""

import functools
from typing import Literal, NamedTuple, Protocol

from firstword.devices.cuda.compiler import Kernel
from firstword.devices.cuda.stages import FACTOR_BYTES, GROUP, SLICE_BYTES, divide_up, round_up
from firstword.devices.cuda.structs import CONSTANTS
from firstword.graph.caches import KVCache
from firstword.graph.layouts import FLOAT_LAYOUTS, PANEL_ROWS, panels_shape

SPAN_TOKENS = CONSTANTS["kSpanTokens"]
_LINE_BYTES = 64
_KV_BITS = {"f16": 16, "q8": 8, "turbo4": 4, "turbo3": 3}


class Size(Protocol):
    """What the choices depend on in a GPU."""

    multiprocessors: int
    shared_bytes: int  # the most that a block may have


class ProductTile(NamedTuple):
    panels: int
    rows: int
    warp_panels: int
    warp_rows: int
    slices: int  # in a stage
    ring_kib: int  # the shared memory for its stages, of which it takes at least two
    copiers: int = 0  # threads that only copy; without any, the workers copy too
    resident_blocks: int = 1  # registers are limited so that a multiprocessor holds this many
    unrolled_groups: int = 16
    converts: int = 0
    read_once: int = 1
    sharing_warps: int = 1


# For steps of up to so many rows, the tiles from the most efficient to the smallest.
PRODUCT_TILES = {
    1: [ProductTile(1, 1, 1, 1, slices=4, ring_kib=54, sharing_warps=4)],
    4: [ProductTile(1, 4, 1, 4, slices=2, ring_kib=54, sharing_warps=4)],
    8: [ProductTile(1, 8, 1, 8, slices=2, ring_kib=48, copiers=64)],
    16: [ProductTile(2, 16, 1, 8, slices=2, ring_kib=80)],
    32: [ProductTile(2, 32, 1, 8, slices=2, ring_kib=96)],
    128: [
        ProductTile(4, 64, 2, 16, slices=1, ring_kib=100, resident_blocks=2),
        ProductTile(2, 64, 1, 16, slices=2, ring_kib=200),
        ProductTile(2, 32, 1, 8, slices=2, ring_kib=96),
    ],
    1 << 30: [
        ProductTile(8, 64, 4, 32, slices=1, ring_kib=70, resident_blocks=3, read_once=0),
        ProductTile(4, 64, 2, 16, slices=1, ring_kib=100, resident_blocks=2),
        ProductTile(2, 32, 1, 8, slices=2, ring_kib=96),
    ],
}


def product_tile(gpu: Size, layout: str, rows: int, outputs: int) -> ProductTile:
    """Takes the most efficient tile that fits and still gives nearly every multiprocessor one."""
    tiles = next(tiles for most, tiles in PRODUCT_TILES.items() if rows <= most)
    fitting = [t for t in tiles if product_kernel(gpu, layout, t).shared_bytes <= gpu.shared_bytes]
    for tile in fitting:
        blocks = divide_up(rows, tile.rows) * divide_up(outputs, PANEL_ROWS * tile.panels)
        if blocks >= 0.9 * gpu.multiprocessors:
            return tile
    return fitting[-1]


def product_kernel(gpu: Size, layout: str, tile: ProductTile) -> Kernel:
    return _product_kernel(gpu.shared_bytes, layout, tile)


@functools.cache
def _product_kernel(shared_bytes: int, layout: str, tile: ProductTile) -> Kernel:
    is_float = layout in FLOAT_LAYOUTS
    line_stride = _LINE_BYTES if is_float else 80 if layout == "q8" else 96
    slices = round_up(tile.slices, 2) if layout in ("q4k", "q6k") else tile.slices
    columns = slices * (GROUP if is_float else SLICE_BYTES)
    lines = panels_shape(layout, PANEL_ROWS, columns)[1] // _LINE_BYTES
    stage_bytes = tile.panels * lines * line_stride
    stage_bytes += slices * tile.rows * (SLICE_BYTES + FACTOR_BYTES)
    workers = 32 * (tile.panels // tile.warp_panels) * (tile.rows // tile.warp_rows)
    name, copiers, threads, term_bytes = (
        "product",
        tile.copiers or workers,
        workers + tile.copiers,
        0,
    )
    if tile.sharing_warps > 1 and not is_float:
        name, copiers = "thin_product", 32 * tile.panels * tile.sharing_warps
        outputs = tile.panels * tile.rows * PANEL_ROWS
        threads = copiers + round_up(outputs, 32)
        term_bytes = 16 * 4 * slices * outputs * (2 if layout in ("q4_offset", "q4k", "q6k") else 1)
    stages = max(2, (min(tile.ring_kib << 10, shared_bytes) - term_bytes) // stage_bytes)
    return Kernel.of(
        name,
        threads=threads,
        shared_bytes=stages * stage_bytes + term_bytes,
        copiers=copiers,
        layout=layout,
        line_stride=line_stride,
        panels=tile.panels,
        rows=tile.rows,
        warp_panels=tile.warp_panels,
        warp_rows=tile.warp_rows,
        slices=slices,
        stages=stages,
        unrolled_groups=tile.unrolled_groups,
        resident_blocks=tile.resident_blocks,
        converts=tile.converts,
        read_once=tile.read_once,
    )


class AttentionTile(NamedTuple):
    threads: int
    sharing_threads: int  # these have the same queries
    own_queries: int
    chunk_kib: int
    stages: int
    resident_blocks: int = 1
    prefetches: bool = False

    @property
    def queries(self) -> int:
        return self.threads // self.sharing_threads * self.own_queries


# A step with very little attention gives each query a block. Otherwise a short chunk's block has
# the queries of one row, and a long chunk's has those of many.
AttentionKind = Literal["single", "short", "long"]


def attention_tile(cache: KVCache, group: int, kind: AttentionKind) -> AttentionTile:
    """`group` query heads share a KV head."""
    if kind == "single":
        return AttentionTile(128, 128, own_queries=1, chunk_kib=16, stages=4, prefetches=True)
    if kind == "short":
        queries = min(8, 1 << (group - 1).bit_length())
        return AttentionTile(128, 128, queries, chunk_kib=8, stages=4)
    # These are the most queries whose sums stay in registers.
    is_plain = "turbo" not in cache.key_format + cache.value_format
    queries = 8 if cache.head_dim <= 128 and is_plain else 4
    sharing = 32 if cache.head_dim <= 256 else 64
    return AttentionTile(4 * sharing, sharing, queries, chunk_kib=8, stages=3)


def attention_kernel(cache: KVCache, group: int, tile: AttentionTile) -> Kernel:
    dim = round_up(cache.head_dim, PANEL_ROWS)
    value_bytes = 2 * dim * _KV_BITS[cache.value_format]
    chunk_bytes = max(value_bytes, (tile.chunk_kib << 10) + 512)  # keys need gaps between pages
    query_bytes = 4 * (dim + SPAN_TOKENS + 3)
    return Kernel.of(
        "attention",
        threads=tile.threads,
        shared_bytes=round_up(tile.stages * chunk_bytes + tile.queries * query_bytes + 224, 16),
        key_format=cache.key_format,
        value_format=cache.value_format,
        head_dim=cache.head_dim,
        group_heads=group,
        sharing_threads=tile.sharing_threads,
        own_queries=tile.own_queries,
        own_dims=1 << (divide_up(dim, tile.sharing_threads) - 1).bit_length(),
        chunk_bytes=chunk_bytes,
        stages=tile.stages,
        resident_blocks=tile.resident_blocks,
        prefetches=int(tile.prefetches),
    )


class ChainTile(NamedTuple):
    threads: int
    pieces: int


def chain_tile(gpu: Size, rows: int, width: int, most_pieces: int) -> ChainTile:
    """Few rows are spread over many threads, since each of a thread's turns waits for memory."""
    if rows > 2 * gpu.multiprocessors:
        return ChainTile(256, 1)
    wanted = min(divide_up(width, 512), divide_up(4 * gpu.multiprocessors, rows))
    pieces = max(count for count in range(1, wanted + 1) if most_pieces % count == 0)
    return ChainTile(1024 if pieces < wanted and width > 1024 * pieces else 256, pieces)
