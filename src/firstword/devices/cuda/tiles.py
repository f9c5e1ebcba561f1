"""Chooses how much work a block of each kernel takes. No choice here can change a result.

The shapes were chosen for sm_90. Other GPUs get the same ones, as far as their shared memory goes.
"""

import functools
from typing import Literal, NamedTuple, Protocol

from firstword.devices.cuda.compiler import Kernel
from firstword.devices.cuda.stages import FACTOR_BYTES, GROUP, SLICE_BYTES, divide_up, round_up
from firstword.devices.cuda.structs import CONSTANTS
from firstword.graph.caches import KVCache
from firstword.graph.layouts import (
    FLOAT_LAYOUTS,
    PANEL_ROWS,
    bundle_columns,
    panels_shape,
    terms_per_group,
)

SPAN_TOKENS = CONSTANTS["kSpanTokens"]
_LINE_BYTES = 64
# Quantized tiles of at most so many rows go to thin_product.cu, with this many threads a panel.
_THIN_ROWS, _THIN_PANEL_THREADS = 4, 128
_KEY_GAPS_BYTES = 16 * 32  # between the pages in a chunk of keys
_TABLES_BYTES = 16 * 8 + 25 * 4  # a span's pages, and the turbo formats' levels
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


# For steps of up to so many rows, the tiles from the most efficient to the smallest.
PRODUCT_TILES = {
    1: [ProductTile(1, 1, 1, 1, slices=4, ring_kib=54, copiers=64)],
    _THIN_ROWS: [ProductTile(1, 4, 1, 4, slices=2, ring_kib=54, copiers=64)],
    8: [ProductTile(2, 8, 1, 8, slices=4, ring_kib=96, copiers=128)],
    16: [ProductTile(2, 16, 1, 8, slices=2, ring_kib=80, copiers=128)],
    32: [ProductTile(2, 32, 1, 8, slices=2, ring_kib=96)],
    1 << 30: [
        ProductTile(8, 64, 4, 32, slices=1, ring_kib=70, resident_blocks=3),
        ProductTile(4, 64, 2, 16, slices=1, ring_kib=100, resident_blocks=2),
        ProductTile(2, 64, 1, 16, slices=2, ring_kib=200),
        ProductTile(2, 32, 1, 8, slices=2, ring_kib=96),
    ],
}


def product_tile(gpu: Size, layout: str, rows: int, outputs: int) -> ProductTile:
    """Takes the most efficient tile that fits and still gives nearly every multiprocessor one."""
    tiles = next(tiles for most, tiles in PRODUCT_TILES.items() if rows <= most)
    fitting = [t for t in tiles if product_kernel(gpu, layout, t).shared_bytes <= gpu.shared_bytes]
    if terms_per_group(layout) > 2:  # the largest warps would spill the third term
        fitting = [tile for tile in fitting if tile.warp_panels < 4]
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
    # The gaps after lines keep a warp's loads in different banks. A stage holds whole bundles.
    line_stride = _LINE_BYTES if is_float else 80 if layout == "q8" else 96
    slices = round_up(tile.slices, divide_up(bundle_columns(layout), SLICE_BYTES))
    columns = slices * (GROUP if is_float else SLICE_BYTES)
    lines = panels_shape(layout, PANEL_ROWS, columns)[1] // _LINE_BYTES
    stage_bytes = tile.panels * lines * line_stride
    stage_bytes += slices * tile.rows * (SLICE_BYTES + FACTOR_BYTES)
    group_terms = terms_per_group(layout)

    def kernel(name: str, threads: int, other_bytes: int, **constants: int) -> Kernel:
        stages = max(2, (min(tile.ring_kib << 10, shared_bytes) - other_bytes) // stage_bytes)
        ring = {"line_stride": line_stride, "slices": slices, "stages": stages}
        sizes = ring | {"panels": tile.panels, "rows": tile.rows} | constants
        return Kernel.of(name, threads, stages * stage_bytes + other_bytes, layout=layout, **sizes)

    if tile.rows <= _THIN_ROWS and not is_float:
        outputs, workers = tile.panels * tile.rows * PANEL_ROWS, tile.panels * _THIN_PANEL_THREADS
        term_bytes = 2 * (columns // GROUP * group_terms) * outputs * 8  # for two stages
        return kernel("thin_product", workers + round_up(outputs, 32), term_bytes, copiers=workers)
    workers = 32 * (tile.panels // tile.warp_panels) * (tile.rows // tile.warp_rows)
    # The largest warps have no registers to spare for a second term.
    is_tight = group_terms > 1 and tile.warp_panels > 1
    resident_blocks = tile.resident_blocks - 1 if is_tight else tile.resident_blocks
    return kernel(
        "product",
        workers + tile.copiers,
        other_bytes=0,
        copiers=tile.copiers or workers,
        warp_panels=tile.warp_panels,
        warp_rows=tile.warp_rows,
        unrolled_groups=(4 if layout == "q4_offset" else 4 // group_terms) if is_tight else 16,
        resident_blocks=max(1, min(resident_blocks, shared_bytes // (2 * stage_bytes))),
    )


class AttentionTile(NamedTuple):
    threads: int
    sharing_threads: int  # these have the same queries
    own_queries: int
    chunk_kib: int
    stages: int
    is_sparse: bool = False  # its few blocks leave the GPU nearly idle, so it works ahead

    @property
    def queries(self) -> int:
        return self.threads // self.sharing_threads * self.own_queries


# A step with very little attention gives each query a block. Otherwise a short chunk's block has
# the queries of one row, and a long chunk's has those of many.
AttentionKind = Literal["single", "short", "long"]


def attention_tile(cache: KVCache, group: int, kind: AttentionKind) -> AttentionTile:
    """Chooses attention's tile, where `group` query heads share a KV head."""
    if kind == "single":
        return AttentionTile(128, 128, own_queries=1, chunk_kib=16, stages=4, is_sparse=True)
    if cache.head_dim > 512:  # each thread has eight dimensions of a query's sums
        return AttentionTile(128 if kind == "short" else 256, 128, 4, chunk_kib=8, stages=3)
    if kind == "short":
        queries = min(8, 1 << (group - 1).bit_length())
        return AttentionTile(128, 128, queries, chunk_kib=8, stages=4)
    # These are the most queries whose sums stay in registers.
    is_plain = cache.key_format == cache.value_format == "f16"
    queries = 8 if cache.head_dim <= 128 and is_plain else 4
    sharing = 32 if cache.head_dim <= 256 else 64
    return AttentionTile(4 * sharing, sharing, queries, chunk_kib=8, stages=3)


def attention_kernel(
    cache: KVCache, group: int, tile: AttentionTile, is_capped: bool = False
) -> Kernel:
    dim = round_up(cache.head_dim, PANEL_ROWS)
    value_bytes = 0 if cache.is_latent else 2 * dim * _KV_BITS[cache.value_format]
    chunk_bytes = max(value_bytes, (tile.chunk_kib << 10) + _KEY_GAPS_BYTES)
    query_bytes = 4 * (dim + SPAN_TOKENS + 3)  # its vector, scores, Softmax and position
    if cache.is_latent:  # and its outputs
        query_bytes += 4 * dim
    shared_bytes = tile.stages * chunk_bytes + tile.queries * query_bytes + _TABLES_BYTES
    return Kernel.of(
        "attention",
        threads=tile.threads,
        shared_bytes=round_up(shared_bytes, 16),
        key_format=cache.key_format,
        value_format=cache.value_format,
        head_dim=cache.head_dim,
        group_heads=group,
        sharing_threads=tile.sharing_threads,
        own_queries=tile.own_queries,
        own_dims=1 << (divide_up(dim, tile.sharing_threads) - 1).bit_length(),
        chunk_bytes=chunk_bytes,
        stages=tile.stages,
        is_sparse=int(tile.is_sparse),
        is_latent=int(cache.is_latent),
        is_capped=int(is_capped),
        is_bidirectional=int(cache.bidirectional),
        sees_images=int(cache.image_rows > 0),
    )


class ChainTile(NamedTuple):
    threads: int
    pieces: int


def chain_tile(gpu: Size, rows: int, width: int, most_pieces: int) -> ChainTile:
    """Chooses a chain's tile. Few rows get many threads, since each load waits for memory."""
    if rows > 2 * gpu.multiprocessors:
        return ChainTile(256, 1)
    wanted = min(divide_up(width, 512), divide_up(4 * gpu.multiprocessors, rows))
    pieces = max(count for count in range(1, wanted + 1) if most_pieces % count == 0)
    return ChainTile(1024 if pieces < wanted and width > 1024 * pieces else 256, pieces)
