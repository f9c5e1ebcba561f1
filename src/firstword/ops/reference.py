"""Each operation in plain NumPy: the specification that the kernels are tested against."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from firstword.ops.interface import Activation, Cache, Floats, HeadMix, Matrix, Rope, Vector, Weight
from firstword.step import BLOCK_TOKENS, StepPlan

# For each cache and block, [keys or values, position, head, dimension], as attention sees them.
ReferencePages = dict[tuple[Cache, int], Floats]

# The positive Lloyd-Max levels for a standard Gaussian.
_LEVELS = {
    "turbo4": [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326],
    "turbo3": [0.2451, 0.7560, 1.3439, 2.1519],
}


def _as_half(x: Floats) -> Floats:
    return np.clip(x, -65504, 65504).astype(np.float16).astype(np.float32)


def _as_stored(heads: Floats, kv_format: str) -> Floats:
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


class ReferenceOps:
    """`weights` are floats; if quantized, they are what the packed weights stand for."""

    def __init__(
        self, weights: Mapping[Weight, Floats], pages: ReferencePages, plan: StepPlan
    ) -> None:
        self._weights, self._pages, self._plan = weights, pages, plan

    def embed(self, table: Matrix, by_position: bool = False) -> Floats:
        indices = self._plan.positions if by_position else self._plan.tokens
        return self._weights[table][list(indices)]

    def linear(self, x: Floats, weight: Matrix, bias: Vector | None = None) -> Floats:
        y = x @ self._weights[weight].T
        return y + self._weights[bias] if bias else y

    def add(self, a: Floats, b: Floats) -> Floats:
        return a + b

    def rms_norm(self, x: Floats, weight: Vector, epsilon: float) -> Floats:
        size: Floats = np.sqrt(np.mean(x * x, axis=1, keepdims=True) + epsilon)
        return x / size * self._weights[weight]

    def layer_norm(self, x: Floats, weight: Vector, bias: Vector, epsilon: float) -> Floats:
        centred = x - x.mean(axis=1, keepdims=True)
        return self.rms_norm(centred, weight, epsilon) + self._weights[bias]

    def activate(self, function: Activation, x: Floats, factor: Floats | None = None) -> Floats:
        match function:
            case "silu":
                gate = (1 + np.tanh(x / 2)) / 2
            case "gelu_tanh":
                gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
            case "gelu":
                gate = (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))) / 2
            case "relu":
                gate = x > 0
        y: Floats = x * gate
        return y if factor is None else y * factor

    def rope(self, x: Floats, rope: Rope) -> Floats:
        positions = np.array(self._plan.positions, np.float32)
        angles = positions[:, None, None] * np.array(rope.frequencies, np.float32)
        cos, sin = np.cos(angles) * rope.gain, np.sin(angles) * rope.gain
        first, second = np.split(x.reshape(len(x), -1, 2 * len(rope.frequencies)), 2, axis=2)
        turned = [first * cos - second * sin, second * cos + first * sin]
        return np.concatenate(turned, axis=2, dtype=np.float32).reshape(x.shape)

    def mix_heads(self, x: Floats, mix: HeadMix) -> Floats:
        centres, gains = mix.for_width(x.shape[1])
        heads = ((x - centres) * gains).reshape(len(x), -1, len(mix.matrix))
        return (heads @ mix.matrix).reshape(len(x), -1)

    def store_kv(self, keys: Floats, values: Floats, cache: Cache) -> None:
        heads = (cache.kv_heads, cache.head_dim)
        for rows, table in self._sequences():
            for row in rows:
                block, slot = divmod(self._plan.positions[row], BLOCK_TOKENS)
                blank = np.zeros((2, BLOCK_TOKENS, *heads), np.float32)
                page = self._pages.setdefault((cache, table[block]), blank)
                page[0, slot] = _as_stored(keys[row].reshape(heads), cache.key_format)
                page[1, slot] = _as_stored(values[row].reshape(heads), cache.value_format)

    def attend(self, queries: Floats, cache: Cache, scale: float) -> Floats:
        out = np.empty_like(queries)
        for rows, table in self._sequences():
            positions = np.array(self._plan.positions[rows.start : rows.stop])
            seen = positions[-1] + 1
            pages = [self._pages[cache, block] for block in table[: -(-seen // BLOCK_TOKENS)]]
            stored = np.concatenate(pages, axis=1)[:, :seen]
            keys, values = stored.transpose(0, 2, 1, 3)[:, :, None]  # [kv head, 1, position, dim]
            heads = queries[rows].reshape(len(rows), cache.kv_heads, -1, cache.head_dim)
            scores = heads.transpose(1, 2, 0, 3) @ keys.swapaxes(2, 3) * scale
            scores[..., np.arange(seen) > positions[:, None]] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            mixed = weights / weights.sum(axis=-1, keepdims=True) @ values
            out[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1)
        return out

    def logit_rows(self, x: Floats) -> Floats:
        return x[list(self._plan.logit_rows)]

    def _sequences(self) -> Iterator[tuple[range, tuple[int, ...]]]:
        rows, tables = self._plan.row_offsets, self._plan.block_offsets
        for i in range(len(rows) - 1):
            yield range(rows[i], rows[i + 1]), self._plan.blocks[tables[i] : tables[i + 1]]
