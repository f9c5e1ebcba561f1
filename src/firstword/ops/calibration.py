"""Runs a text through a model one operation at a time, to learn what its activations are like.

It runs on the kernels, and NumPy only adds rows in order, so every machine learns the same bits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from firstword.ops import _native
from firstword.ops.compression import HeadStatistics
from firstword.ops.interface import Bytes, Cache, Floats, Forward, Matrix, Recurrence
from firstword.ops.isa import Isa
from firstword.ops.packed import Weights
from firstword.ops.pages import allocate_pages, allocate_states
from firstword.ops.program import WeightBinder, row_bytes, run_step
from firstword.ops.tracer import Call, Value, trace
from firstword.step import StepPlan, blocks_for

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
        tables = [0, *accumulate(blocks_for(len(window)) for window in windows)]
        self._plan = StepPlan(
            tuple(token for window in windows for token in window),
            tuple(position for window in windows for position in range(len(window))),
            (0, *accumulate(map(len, windows))),
            tuple(range(tables[-1])),
            tuple(tables),
            (),
        )

    def groups(self, value: Value) -> Bytes:
        if value not in self._live:
            shape = len(self._plan.tokens) * value.fanout, row_bytes(value)
            self._live[value] = np.empty(shape, np.uint8)
        return self._live[value]

    def pages(self, cache: Cache) -> _native.Pages:
        if cache not in self._pages:
            self._pages |= allocate_pages([cache], len(self._plan.blocks))
        return super().pages(cache)

    def states(self, recurrence: Recurrence) -> Floats:
        return allocate_states([recurrence], len(self._plan.row_offsets) - 1)[recurrence]

    def _each_call(self, advance: Callable[[], None]) -> Iterator[Call]:
        """Yields each call when its inputs are ready, and runs it afterwards."""
        last_reader = {read: call for call in self.calls for read in (*call.inputs, call.cache)}
        for call in self.calls:
            yield call
            self.program = _native.Program(self._isa, self._threads, len(self._plan.tokens), 1)
            self.program.start_stage(call.fanout)
            call.emit(self, call.output)
            run_step(self.program, self._plan)
            for value in call.inputs:
                if last_reader[value] is call:
                    self._live.pop(value, None)
            if call.cache and last_reader[call.cache] is call:
                del self._pages[call.cache]
            advance()

    def importances(self, advance: Callable[[], None]) -> Iterator[tuple[Matrix, Floats]]:
        """Yields each quantized matrix, before it is first read, with its mean squared inputs."""
        squares: dict[Value, Floats] = {}
        for call in self._each_call(advance):
            squares = {value: rows for value, rows in squares.items() if value in self._live}
            source = call.inputs[0] if call.inputs else call.output
            if call.kind == "scatter" and source.quantized:
                pairs = np.argsort(self._chosen(call), kind="stable")
                squares[call.output] = squares[source][pairs // call.output.fanout]
            elif call.output.quantized:
                squares[call.output] = np.square(self.floats(source))
            elif call.kind == "experts" and source.quantized:
                counts = np.bincount(self._chosen(call), minlength=len(call.matrices))
                yield from zip(call.matrices, _by_expert(squares[source], counts), strict=True)
            elif call.matrices and source.quantized:
                yield call.matrices[0], _mean(squares[source])

    def _chosen(self, call: Call) -> NDArray[np.intp]:
        """The expert of each choice of each token."""
        return self.floats(call.inputs[1])[:, : call.output.fanout].ravel().astype(np.intp)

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


def _by_expert(rows: Floats, counts: NDArray[np.intp]) -> Iterator[Floats]:
    """Each one's mean. That of all counts as a few more rows, for those that were seldom chosen."""
    usual = np.tile(_mean(rows), (4, 1))
    return (_mean(np.concatenate([usual, own])) for own in np.split(rows, np.cumsum(counts)[:-1]))


def _floored(variances: Floats) -> Floats:
    """Relative to each head's largest, and never so small that other text would be amplified."""
    relative: Floats = variances / (variances.max(axis=1, keepdims=True) + np.float32(1e-30))
    return relative + np.float32(1e-3)
