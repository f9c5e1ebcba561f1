"""Runs a text through a model one operation at a time, to learn what its activations are like.

It runs on the kernels, and NumPy only adds rows in order, so its results are bit-identical.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from firstword.arrays import Bytes, Floats
from firstword.devices.cpu import _native
from firstword.devices.cpu.binding import Binder
from firstword.devices.cpu.device import CpuDevice
from firstword.devices.cpu.memory import allocate_blocks
from firstword.devices.cpu.stages import row_bytes, stage_fanout
from firstword.graph.caches import KVCache, LayerCache, cache_groups
from firstword.graph.graph import Call, Graph
from firstword.graph.ops.attention import KVOp, StoreKV
from firstword.graph.ops.base import CacheOp, Value
from firstword.graph.ops.products import ExpertLinear, Linear, Scatter
from firstword.graph.ops.rows import Quantize
from firstword.graph.packed import Weights
from firstword.graph.rewrites.kv_compression import HeadStatistics
from firstword.graph.rewrites.lowering import lowered
from firstword.graph.weights import Matrix
from firstword.step import blocks_for

MAX_TOKENS = 4096


class Calibration:
    """One step over `windows`, which are sequences of at most MAX_TOKENS tokens in all.

    Each call is a native program of its own, so that a matrix can be packed just before it is
    first read. A buffer or a layer's cache lives only from its first use to its last.
    """

    def __init__(
        self, graph: Graph, weights: Weights, windows: Sequence[Sequence[int]], cpu: CpuDevice
    ) -> None:
        calls = lowered(graph, weights.is_quantized).calls
        self.calls = [call for call in calls if not call.output.in_head]
        self._cpu, self._windows, self._weights = cpu, windows, weights
        self._groups = cache_groups(graph.caches)
        self._tokens = [token for window in windows for token in window]
        self._block_edges = [0, *accumulate(blocks_for(len(window)) for window in windows)]
        self._live: dict[Value | LayerCache, Bytes] = {}

    @property
    def _binder(self) -> Binder:
        return Binder(self._weights, self._groups, self._buffer, self._blocks)

    def _buffer(self, value: Value) -> Bytes:
        if value not in self._live:
            shape = len(self._tokens) * value.fanout, row_bytes(value)
            self._live[value] = np.zeros(shape, np.uint8)  # an input that is not given is zero
        return self._live[value]

    def _blocks(self, cache: LayerCache) -> Bytes:
        if cache not in self._live:
            count = len(self._windows) if cache.kind == "state" else self._block_edges[-1]
            self._live[cache] = allocate_blocks([cache], count)
        return self._live[cache]

    def _each_call(self, advance: Callable[[], None]) -> Iterator[Call]:
        """Yields each call when its inputs are ready, and runs it afterwards."""
        positions = [position for window in self._windows for position in range(len(window))]
        row_offsets = [0, *accumulate(map(len, self._windows))]
        kv_tables = [list(range(*edges)) for edges in pairwise(self._block_edges)]
        state_tables = [[index, index] for index in range(len(self._windows))]
        tables = [state_tables if group.kind == "state" else kv_tables for group in self._groups]
        last_user = {used: call for call in self.calls for used in _uses(call)}
        for call in self.calls:
            yield call
            program = _native.Program(self._cpu.isa, self._cpu.pool, len(self._tokens), 1)
            program.start_stage(stage_fanout(call))
            self._binder.write(program, call)
            program.run(self._tokens, positions, row_offsets, tables, [], [])
            for used in _uses(call):
                if last_user[used] is call:
                    self._live.pop(used, None)
            advance()

    def importances(self, advance: Callable[[], None]) -> Iterator[tuple[Matrix, Floats]]:
        """Yields each quantized matrix, before it is first read, with its mean squared inputs."""
        squares: dict[Value, Floats] = {}  # of the floats that each quantized value was made from
        for call in self._each_call(advance):
            squares = {value: rows for value, rows in squares.items() if value in self._live}
            match call.op:
                case Quantize():
                    squares[call.output] = np.square(self._binder.floats(call.inputs[0]))
                case Scatter() if call.inputs[0].quantized:
                    pairs = np.argsort(self._chosen(call), kind="stable")
                    squares[call.output] = squares[call.inputs[0]][pairs // call.output.fanout]
                case ExpertLinear(experts=experts) if call.inputs[0].quantized:
                    counts = np.bincount(self._chosen(call), minlength=len(experts))
                    yield from zip(
                        experts, _by_expert(squares[call.inputs[0]], counts), strict=True
                    )
                case Linear(weight=weight) if call.inputs[0].quantized:
                    yield weight, _mean(squares[call.inputs[0]])

    def _chosen(self, call: Call) -> NDArray[np.intp]:
        """The expert of each choice of each token, for a call whose second input is the routes."""
        return self._binder.floats(call.inputs[1])[:, : call.output.fanout].ravel().astype(np.intp)

    def head_statistics(self, advance: Callable[[], None]) -> Mapping[KVCache, HeadStatistics]:
        statistics, stored = {}, {}
        for call in self._each_call(advance):
            if not isinstance(call.op, KVOp):
                continue
            cache, rows = call.op.cache, self._binder.floats(call.inputs[0])
            shape = cache.kv_heads, cache.head_dim
            if isinstance(call.op, StoreKV):
                means = _mean(rows)
                stored[cache] = means.reshape(shape), _mean(np.square(rows - means)).reshape(shape)
                continue
            key_means, spread = stored[cache]
            power = _mean(np.square(rows)).reshape(shape[0], -1, shape[1])
            # Rounding errors reach the scores least when keys and queries are equally large.
            gains = np.sqrt(np.sqrt(_floored(_mean(power.swapaxes(0, 1))) / _floored(spread)))
            statistics[cache] = HeadStatistics(key_means, gains)
        return statistics


def _uses(call: Call) -> list[Value | LayerCache]:
    return [*call.inputs, *([call.op.layer_cache] if isinstance(call.op, CacheOp) else [])]


def _mean(rows: Floats) -> Floats:
    total = np.zeros(rows.shape[1:], np.float32)
    for row in rows:
        total += row
    return total / np.float32(len(rows))


def _by_expert(rows: Floats, counts: NDArray[np.intp]) -> Iterator[Floats]:
    """Gives the mean of each expert's rows, steadied by a few copies of the mean of all rows."""
    usual = np.tile(_mean(rows), (4, 1))
    return (_mean(np.concatenate([usual, own])) for own in np.split(rows, np.cumsum(counts)[:-1]))


def _floored(variances: Floats) -> Floats:
    """Divides by each head's largest, with a floor so that other text is not amplified."""
    relative: Floats = variances / (variances.max(axis=1, keepdims=True) + np.float32(1e-30))
    return relative + np.float32(1e-3)
