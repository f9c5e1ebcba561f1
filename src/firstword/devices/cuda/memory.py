"""A runner's memory on the GPU, and the structs that describe its parts to the kernels."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstword.arrays import Floats
from firstword.devices.cpu.memory import cache_bytes, key_page_bytes
from firstword.devices.cuda.driver import Gpu, Memory, Stream
from firstword.devices.cuda.stages import SLICE_BYTES, buffer_bytes, round_up, row_bytes
from firstword.devices.cuda.structs import struct
from firstword.devices.stages import Stage, place_values
from firstword.graph.caches import KVCache, LayerCache, group_index, members
from firstword.graph.graph import Graph
from firstword.graph.ops.base import Value
from firstword.graph.packed import Weights
from firstword.graph.weights import Matrix, Vector, find_wholes
from firstword.hardware import reserve
from firstword.step import CacheGroup

_PAGE_BYTES = 2 << 20  # the driver's unit of memory


class Constants:
    """Uploads a graph's weights and other arrays that no step changes, each of them once."""

    def __init__(self, gpu: Gpu, stream: Stream, graph: Graph, weights: Weights) -> None:
        self._gpu, self._stream, self._weights = gpu, stream, weights
        self._pages: list[Memory] = []
        self._free_bytes = 0  # at the end of the last page
        self._arrays: dict[object, int] = {}
        self._matrices: dict[Matrix, Any] = {}

        # A matrix may lie within another, as a rank's share of a tied output layer does.
        wholes = find_wholes(graph.matrices, graph.matrices)
        panels = {whole: weights.matrices[whole].panels for whole in wholes.values()}
        self._add_page(sum(round_up(each.nbytes, SLICE_BYTES) for each in panels.values()))
        addresses = {whole: self._upload(each) for whole, each in panels.items()}
        for matrix, whole in wholes.items():
            panel_bytes = panels[whole].shape[1]
            self._matrices[matrix] = struct(
                "Matrix",
                data=addresses[whole] + (matrix.first_row - whole.first_row) // 16 * panel_bytes,
                layout=weights.matrices[whole].layout,
                columns=matrix.columns,
                panel_bytes=panel_bytes,
            )

    def matrix(self, matrix: Matrix) -> Any:
        return self._matrices[matrix]

    def floats(self, source: Vector | Sequence[float] | NDArray[Any] | None) -> int | None:
        if source is None:
            return None
        if isinstance(source, np.ndarray) and source.dtype.kind in "iu":  # indices, or f16 as bits
            return self.array(source)
        values = self._weights.vectors[source] if isinstance(source, Vector) else source
        return self.array(np.ascontiguousarray(values, np.float32))

    def joined(self, vectors: Sequence[Vector]) -> int | None:
        values = [self._weights.vectors[vector] for vector in vectors]
        return self.array(np.concatenate(values)) if values else None

    def number(self, source: Vector | float) -> float:
        """Gives a scalar argument, which a checkpoint stores as a vector of length one."""
        return self._weights.vectors[source].item() if isinstance(source, Vector) else source

    def array(self, array: NDArray[Any]) -> int:
        key = hashlib.sha256(array.tobytes()).digest()
        if key not in self._arrays:
            self._arrays[key] = self._upload(array)
        return self._arrays[key]

    def _add_page(self, size: int) -> None:
        self._free_bytes = round_up(size, _PAGE_BYTES)
        self._pages.append(Memory(self._gpu, self._free_bytes))

    def _upload(self, array: NDArray[Any]) -> int:
        size = round_up(array.nbytes, SLICE_BYTES)
        if size > self._free_bytes:
            self._add_page(size)
        address = self._pages[-1].address + self._pages[-1].size - self._free_bytes
        self._free_bytes -= size
        self._stream.upload(address, np.ascontiguousarray(array))
        return address


class Buffers:
    """The values of a graph, and `spare_bytes` that any one stage may use as it likes."""

    def __init__(
        self,
        gpu: Gpu,
        stages: list[Stage],
        output: Value | None,
        *,
        spare_bytes: int,
        step_rows: int,
    ) -> None:
        self.step_rows = step_rows
        self._offsets, size = place_values(stages, output, buffer_bytes, step_rows)
        self._memory = Memory(gpu, size + spare_bytes)
        self.spare = self._memory.address + size
        # Only what crosses to the host is ever touched. MPI needs it to stay at one address.
        self._on_host = reserve(size)

    def address(self, value: Value) -> int:
        return self._memory.address + self._offsets[value]

    def on_host(self, value: Value, tokens: int) -> Floats:
        """The place of the value's rows in the host's memory, with their padding."""
        rows, size = tokens * value.fanout, row_bytes(value)
        data = self._on_host[self._offsets[value] :][: rows * size]
        return data.view(np.float32).reshape(rows, size // 4)

    def rows(self, value: Value) -> Any:
        return rows_at(self.address(value), value)


def rows_at(address: int, value: Value) -> Any:
    return struct("Rows", data=address, width=value.width, stride=row_bytes(value) // 4)


class Pools:
    """The blocks of the cache groups. A block has the bytes that it has on the CPU."""

    def __init__(self, gpu: Gpu, graph: Graph, groups: Sequence[CacheGroup]) -> None:
        self._groups = groups
        self.block_bytes: list[int] = []
        self.memory: list[Memory] = []
        self._addresses: dict[LayerCache, int] = {}
        for group in groups:
            caches = members(group, graph.caches)
            self.block_bytes.append(sum(map(cache_bytes, caches)))
            self.memory.append(Memory(gpu, group.num_blocks * self.block_bytes[-1]))
            address = self.memory[-1].address
            for cache in caches:
                self._addresses[cache] = address
                address += cache_bytes(cache)

    def locate(self, cache: LayerCache) -> tuple[int, int, int]:
        """Gives a layer's address in block 0, the size of a block, and the cache group."""
        group = group_index(self._groups, cache)
        return self._addresses[cache], self.block_bytes[group], group

    def pages(self, cache: KVCache) -> Any:
        address, block_bytes, group = self.locate(cache)
        return struct(
            "Pages",
            data=address,
            block_stride=block_bytes,
            key_format=cache.key_format,
            value_format=cache.value_format,
            kv_heads=cache.kv_heads,
            head_dim=cache.head_dim,
            key_bytes=key_page_bytes(cache),
            head_bytes=cache_bytes(cache) // cache.kv_heads,
            window=cache.window,
            cache_group=group,
        )
