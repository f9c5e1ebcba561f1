"""Compresses the KV cache from outside the model.

Keys and values are rotated before they are stored, which makes their coordinates close to
Gaussian. Queries are rotated to match, and attention's output is rotated back.

With statistics from calibration, a head's mean key is taken off first, which softmax ignores. Each
key coordinate is also scaled against its query coordinate, so that rounding errors fall where
queries are small. Values keep their mean: the first token draws much attention and has a value
near zero, which centring would make large and so inexact.
"""

import functools
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, cast

import numpy as np

from firstword.ops.interface import Cache, Floats, Forward, HeadMix, Ops, T

_DIM_MULTIPLE = 32


@dataclass(frozen=True)
class HeadStatistics:
    """[KV head, dimension] each."""

    key_means: Floats
    key_gains: Floats


def needs_statistics(kv_format: str) -> bool:
    return kv_format.startswith("turbo")


def compressed(
    forward: Forward[T], kv_format: str, statistics: Mapping[Cache, HeadStatistics]
) -> Forward[T]:
    """`kv_format` is one format, or keys/values."""
    if kv_format == "f16":
        return forward
    return lambda ops: forward(cast(Ops[T], _Compressing(ops, kv_format, statistics)))


@functools.cache
def _rotation(dim: int) -> Floats:
    """[dim, padded dim] with orthonormal rows: random signs, then a Hadamard transform.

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


class _Compressing(Generic[T]):
    def __init__(
        self, ops: Ops[T], kv_format: str, statistics: Mapping[Cache, HeadStatistics]
    ) -> None:
        self._ops, self._statistics = ops, statistics
        self._formats = kv_format.split("/")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def _stored(self, cache: Cache) -> Cache:
        keys, values = self._formats[0], self._formats[-1]
        dim = _rotation(cache.head_dim).shape[1]
        return replace(cache, head_dim=dim, key_format=keys, value_format=values)

    def _key_mix(self, cache: Cache) -> HeadMix:
        rotation, seen = _rotation(cache.head_dim), self._statistics.get(cache)
        return HeadMix(seen.key_means, seen.key_gains, rotation) if seen else _plain(rotation)

    def store_kv(self, keys: T, values: T, cache: Cache) -> None:
        keys = self._ops.mix_heads(keys, self._key_mix(cache))
        values = self._ops.mix_heads(values, _plain(_rotation(cache.head_dim)))
        self._ops.store_kv(keys, values, self._stored(cache))

    def attend(self, queries: T, cache: Cache, scale: float) -> T:
        keys = self._key_mix(cache)
        matching = HeadMix(np.zeros_like(keys.centres), np.reciprocal(keys.gains), keys.matrix)
        mixed = self._ops.attend(self._ops.mix_heads(queries, matching), self._stored(cache), scale)
        return self._ops.mix_heads(mixed, _plain(keys.matrix.T))


def _plain(matrix: Floats) -> HeadMix:
    shape = 1, len(matrix)
    return HeadMix(np.zeros(shape, np.float32), np.ones(shape, np.float32), matrix)
