"""Runs a text through a model one operation at a time, to learn what its activations are like.

It runs on the kernels, and NumPy only adds rows in order, so every machine learns the same bits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from firstword.ops import _native
from firstword.ops.compression import HeadStatistics
from firstword.ops.interface import Bytes, Cache, Floats, Forward, Matrix
from firstword.ops.isa import Isa
from firstword.ops.packed import Weights
from firstword.ops.pages import allocate_pages
from firstword.ops.program import WeightBinder, row_bytes
from firstword.ops.tracer import Call, Value, trace
from firstword.step import BLOCK_TOKENS

MAX_TOKENS = 4096


class Calibration(WeightBinder):
    """`windows` are sequences of tokens, MAX_TOKENS at most in all."""

    def __init__(
        self,
        forward: Forward[Value],
        weights: Weights,
        windows: Sequence[Sequence[int]],
        isa: Isa,
        threads: int,
    ) -> None:
        super().__init__(weights)
        calls = trace(forward, weights.is_quantized).calls
        self.calls = [call for call in calls if not call.output.in_head]
        self._isa, self._threads = isa, threads
        self._live: dict[Value, Bytes] = {}
        self._tokens = [token for window in windows for token in window]
        self._positions = [position for window in windows for position in range(len(window))]
        self._rows, self._tables = [0], [0]
        for window in windows:
            self._rows.append(self._rows[-1] + len(window))
            self._tables.append(self._tables[-1] + -(-len(window) // BLOCK_TOKENS))

    def groups(self, value: Value) -> Bytes:
        if value not in self._live:
            self._live[value] = np.empty((len(self._tokens), row_bytes(value)), np.uint8)
        return self._live[value]

    def pages(self, cache: Cache) -> _native.Pages:
        if cache not in self._pages:
            self._pages = allocate_pages([cache], self._tables[-1])  # the layer before is done
        return super().pages(cache)

    def _each_call(self, advance: Callable[[], None]) -> Iterator[Call]:
        """Yields each call when its inputs are ready, and runs it afterwards."""
        last_reader = {value: call for call in self.calls for value in call.inputs}
        for call in self.calls:
            yield call
            self.program = _native.Program(self._isa, self._threads, len(self._tokens), 1)
            call.emit(self, call.output)
            blocks = range(self._tables[-1])
            self.program.run(self._tokens, self._positions, self._rows, blocks, self._tables, ())
            for value in call.inputs:
                if last_reader[value] is call:
                    self._live.pop(value, None)
            advance()

    def importances(self, advance: Callable[[], None]) -> Iterator[tuple[Matrix, Floats]]:
        """Yields each quantized matrix, before it is first read, with its mean squared inputs."""
        squares = {}
        for call in self._each_call(advance):
            if call.output.quantized:
                squares[call.output] = _mean(np.square(self.floats(call.inputs[0])))
            elif call.matrix and call.inputs[0].quantized:
                yield call.matrix, squares[call.inputs[0]]

    def head_statistics(self, advance: Callable[[], None]) -> Mapping[Cache, HeadStatistics]:
        statistics, stored = {}, {}
        for call in self._each_call(advance):
            if call.cache is None:
                continue
            shape = call.cache.kv_heads, call.cache.head_dim
            if call.kind != "attention":
                keys = self.floats(call.inputs[0])
                means = _mean(keys)
                spread = _mean(np.square(keys - means))
                stored[call.cache] = means.reshape(shape), spread.reshape(shape)
                continue
            key_means, spread = stored[call.cache]
            power = _mean(np.square(self.floats(call.inputs[0]))).reshape(shape[0], -1, shape[1])
            # Rounding errors reach the scores least when keys and queries are equally large.
            gains = np.sqrt(np.sqrt(_floored(_mean(power.swapaxes(0, 1))) / _floored(spread)))
            statistics[call.cache] = HeadStatistics(key_means, gains)
        return statistics


def _mean(rows: Floats) -> Floats:
    total = np.zeros(rows.shape[1:], np.float32)
    for row in rows:
        total += row
    return total / np.float32(len(rows))


def _floored(variances: Floats) -> Floats:
    """Relative to each head's largest, and never so small that other text would be amplified."""
    relative: Floats = variances / (variances.max(axis=1, keepdims=True) + np.float32(1e-30))
    return relative + np.float32(1e-3)
