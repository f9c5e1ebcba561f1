"""Paged attention: storing keys and values, and attending to them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from firstword.arrays import Floats
from firstword.graph.caches import KVCache
from firstword.graph.ops.base import CacheOp, ReferenceStep
from firstword.graph.ops.split_rules import ByKVHead, SplitRule
from firstword.graph.weights import Filter, Vector
from firstword.step import BLOCK_TOKENS

# The positive Lloyd-Max levels for a standard Gaussian.
_LEVELS = {
    "turbo4": [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326],
    "turbo3": [0.2451, 0.7560, 1.3439, 2.1519],
}


@dataclass(frozen=True)
class KVOp(CacheOp):
    cache: KVCache

    @property
    def layer_cache(self) -> KVCache:
        return self.cache

    @property
    def split_rule(self) -> SplitRule:
        return ByKVHead()

    def _block(self, step: ReferenceStep, number: int) -> Floats:
        """Gives a block of the reference as [keys or values, position, head, dimension]."""
        shape = -1, BLOCK_TOKENS, self.cache.kv_heads, self.cache.head_dim
        return step.block(self.cache, number).reshape(shape)


@dataclass(frozen=True)
class StoreKV(KVOp):
    """Writes each row's keys and values to its position in the cache. The output is empty."""

    def output_width(self, *widths: int) -> int:
        return 0

    @property
    def label(self) -> str:
        return "store_kv"

    def reference(self, step: ReferenceStep, keys: Floats, values: Floats) -> Floats:
        cache = self.cache
        for rows, table in step.sequences(cache):
            for row in rows:
                index, offset = divmod(step.plan.positions[row], BLOCK_TOKENS)
                block, shape = self._block(step, table[index]), (cache.kv_heads, -1)
                block[-1, offset] = _as_stored(values[row].reshape(shape), cache.value_format)
                block[0, offset] = _as_stored(keys[row].reshape(shape), cache.key_format)
        return keys[:, :0]


@dataclass(frozen=True)
class Attention(KVOp):
    """Each row's queries attend to the stored keys and values of its sequence."""

    scale: float  # multiplies the scores
    soft_cap: float = 0  # bounds the scaled scores, unless it is 0
    sinks: Vector | None = None  # each query head's softmax has this score too, with no value
    # Bidirectional attention may add these to each head's scores, by the distance from the query
    # to the key. The middle one is for a distance of 0.
    distance_biases: Filter | None = None

    def for_columns(self, columns: range) -> Self:
        heads = range(columns.start // self.cache.head_dim, columns.stop // self.cache.head_dim)
        biases = self.distance_biases and self.distance_biases.part(heads)
        return replace(self, sinks=self.sinks and self.sinks.part(heads), distance_biases=biases)

    def reference(self, step: ReferenceStep, queries: Floats) -> Floats:
        cache, out = self.cache, np.empty_like(queries)
        for rows, table in step.sequences(cache):
            positions = np.array(step.plan.positions[rows.start : rows.stop])
            ahead = np.zeros_like(positions)
            if cache.image_rows and step.plan.rows_ahead:
                ahead += step.plan.rows_ahead[rows.start : rows.stop]
            end = positions[-1] + ahead[-1] + 1
            window = cache.window or end
            seen = np.arange(max(0, positions[0] + 1 - window), end)
            blocks = table[seen[0] // BLOCK_TOKENS : seen[-1] // BLOCK_TOKENS + 1]
            stored = np.concatenate([self._block(step, block) for block in blocks], axis=1)
            stored = stored[:, seen[0] % BLOCK_TOKENS :][:, : len(seen)]
            keys, values = stored.transpose(0, 2, 1, 3)[[0, -1], :, None]  # [KV head, 1, seen, dim]
            heads = queries[rows].reshape(len(rows), cache.kv_heads, -1, cache.head_dim)
            scores = heads.transpose(1, 2, 0, 3) @ keys.swapaxes(2, 3) * self.scale
            if self.soft_cap:
                scores = np.tanh(scores / self.soft_cap) * self.soft_cap
            ages = positions[:, None] - seen
            if self.distance_biases:
                biases = step.weights[self.distance_biases]
                scores += biases[:, biases.shape[1] // 2 - ages].reshape(scores.shape)
            is_too_far_ahead = ages <= -window if cache.bidirectional else ages < -ahead[:, None]
            scores[..., is_too_far_ahead | (ages >= window)] = -np.inf
            sinks = step.weights[self.sinks] if self.sinks else None
            mixed = attention_weights(scores, sinks) @ values
            out[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1)
        return out


def attention_weights(scores: Floats, sinks: Floats | None) -> Floats:
    """Takes the softmax of [heads..., query, key]. A head's sink keeps a share for itself."""
    top = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - top)
    totals = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        totals += np.exp(np.minimum(sinks.reshape(*scores.shape[:-2], 1, 1) - top, 64))
    shares: Floats = weights / totals
    return shares


def _as_half(x: Floats) -> Floats:
    return np.clip(x, -65504, 65504).astype(np.float16).astype(np.float32)


def _as_stored(heads: Floats, kv_format: str) -> Floats:
    """Rounds [head, dimension] to what attention would read back from a cache of this format."""
    if kv_format == "f16":
        return _as_half(heads)
    if kv_format == "q8":
        scale = _as_half(np.abs(heads).max(axis=1, keepdims=True) / 127)
        codes = np.clip(np.rint(heads / np.maximum(scale, 1e-30)), -127, 127)
    else:
        levels = np.array(_LEVELS[kv_format], np.float32)
        norms = np.linalg.norm(heads, axis=1, keepdims=True)
        sizes = np.abs(heads) / np.maximum(norms, 1e-30) * math.sqrt(heads.shape[1])
        codes = np.copysign(levels[np.abs(sizes[..., None] - levels).argmin(axis=2)], heads)
        scale = _as_half(norms / np.linalg.norm(codes, axis=1, keepdims=True))
    stored: Floats = codes * scale
    return stored
