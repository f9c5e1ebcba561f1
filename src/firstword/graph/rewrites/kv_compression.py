"""Compresses the KV cache from outside the model.

Keys and values are rotated before they are stored, which makes their coordinates close to
Gaussian. Queries are rotated to match, and attention's output is rotated back.

With statistics from calibration, a head's mean key is taken off first, which softmax ignores. Each
key coordinate is also scaled against its query coordinate, so that rounding errors fall where
queries are small. Values keep their mean: the first token draws much attention and has a value
near zero, which centring would make large and so inexact.

Sinks and capped scores do not ignore the mean key, so it stays in their layers. A latent cache's
keys are also its values, so they are only rotated, and take the keys' format.
"""

import functools
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from firstword.arrays import Floats
from firstword.graph.caches import KVCache
from firstword.graph.graph import Call, Graph, GraphBuilder, rewritten
from firstword.graph.ops.attention import Attention, KVOp, StoreKV
from firstword.graph.ops.base import Value
from firstword.graph.ops.rows import MixHeads

_DIM_MULTIPLE = 32


@dataclass(frozen=True)
class HeadStatistics:
    """What calibration learned of one layer's keys. Each array is [KV head, dimension]."""

    key_means: Floats
    key_gains: Floats


def needs_statistics(kv_format: str) -> bool:
    return kv_format.startswith("turbo")


def with_kv_format(
    graph: Graph, kv_format: str, statistics: Mapping[KVCache, HeadStatistics]
) -> Graph:
    """Stores KV in `kv_format`, which is one format or KEYS/VALUES. `statistics` may be empty."""
    if kv_format == "f16":
        return graph
    formats = kv_format.split("/")
    uncentred = {op.cache for op, _ in graph.calls_of(Attention) if op.sinks or op.soft_cap}

    def emit(builder: GraphBuilder, call: Call, inputs: list[Value]) -> Value:
        op = call.op
        if not isinstance(op, KVOp):
            return builder.apply(op, *inputs)
        rotation, keys = _rotation(op.cache.head_dim), statistics.get(op.cache)
        stored = replace(
            op.cache, head_dim=rotation.shape[1], key_format=formats[0], value_format=formats[-1]
        )
        if stored.is_latent:
            stored, keys = replace(stored, value_format=formats[0]), None
        means = keys.key_means if keys and op.cache not in uncentred else None
        gains = keys.key_gains if keys else None
        if isinstance(op, StoreKV):
            mixed_keys = _mix(builder, inputs[0], rotation, means, gains)
            values = mixed_keys if stored.is_latent else _mix(builder, inputs[1], rotation)
            return builder.apply(StoreKV(stored), mixed_keys, values)
        queries = _mix(
            builder, inputs[0], rotation, gains=np.reciprocal(keys.key_gains) if keys else None
        )
        return _mix(builder, builder.apply(replace(op, cache=stored), queries), rotation.T)

    return rewritten(graph, emit)


def _mix(
    builder: GraphBuilder,
    x: Value,
    matrix: Floats,
    centres: Floats | None = None,
    gains: Floats | None = None,
) -> Value:
    """Rotates each head. `centres` and `gains` are [KV head, dimension], also for queries."""

    def by_column(values: Floats | None, neutral: float) -> Floats:
        if values is None:
            return np.full(x.width, neutral, np.float32)
        return np.repeat(values, x.width // values.size, axis=0).ravel()

    return builder.apply(MixHeads(by_column(centres, 0), by_column(gains, 1), matrix), x)


@functools.cache
def _rotation(dim: int) -> Floats:
    """Makes a [dim, padded dim] matrix with orthonormal rows: random signs, then a Hadamard.

    A size that is no power of two gets two transforms, which overlap in the middle.
    """
    padded = -(-dim // _DIM_MULTIPLE) * _DIM_MULTIPLE
    size = 1 << padded.bit_length() - 1
    matrix = np.eye(dim, padded)
    for start in sorted({0, padded - size}):
        noise = hashlib.shake_128(f"signs {start}".encode()).digest(size)
        part = matrix[:, start : start + size] * [1 - 2 * (byte & 1) for byte in noise]
        for level in range(size.bit_length() - 1):
            a, b = np.split(part.reshape(dim, -1, 2 << level), 2, axis=2)
            part = np.concatenate([a + b, a - b], axis=2).reshape(dim, size)
        matrix[:, start : start + size] = part / math.sqrt(size)
    return matrix.astype(np.float32)
