"""Each operation in plain NumPy: the specification that the kernels are tested against."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from firstword.ops.interface import (
    Activation,
    Cache,
    Floats,
    HeadMix,
    Matrix,
    Recurrence,
    Rope,
    Routing,
    Vector,
    Weight,
)
from firstword.step import BLOCK_TOKENS, StepPlan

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


def _sigmoid(x: Floats) -> Floats:
    gate: Floats = (1 + np.tanh(x / 2)) / 2
    return gate


def _unit(x: Floats) -> Floats:
    scaled: Floats = x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6)
    return scaled


@dataclass
class ReferenceMemory:
    # By block: [keys or values, position, head, dimension], as attention sees them.
    pages: dict[tuple[Cache, int], Floats] = field(default_factory=dict)
    # By slot: the convolution's last inputs, and [head, key dimension, value dimension].
    states: dict[tuple[Recurrence, int], tuple[Floats, Floats]] = field(default_factory=dict)


class ReferenceOps:
    """`weights` are floats; if quantized, they are what the packed weights stand for."""

    def __init__(
        self, weights: Mapping[Weight, Floats], memory: ReferenceMemory, plan: StepPlan
    ) -> None:
        self._weights, self._plan = weights, plan
        self._pages, self._states = memory.pages, memory.states

    def embed(self, table: Matrix, by_position: bool = False) -> Floats:
        indices = self._plan.positions if by_position else self._plan.tokens
        return self._weights[table][list(indices)]

    def linear(self, x: Floats, weight: Matrix, bias: Vector | None = None) -> Floats:
        y = x @ self._weights[weight].T
        return y + self._weights[bias] if bias else y

    def add(self, a: Floats, b: Floats) -> Floats:
        return a + b

    def scale(self, x: Floats, gain: float | Vector) -> Floats:
        return x * (self._weights[gain] if isinstance(gain, Vector) else np.float32(gain))

    def soft_cap(self, x: Floats, limit: float) -> Floats:
        capped: Floats = np.tanh(x / limit) * limit
        return capped

    def columns(self, x: Floats, first: int, count: int, period: int) -> Floats:
        return x.reshape(len(x), -1, period)[..., first : first + count].reshape(len(x), -1)

    def rms_norm(self, x: Floats, weight: Vector | int, epsilon: float) -> Floats:
        gains = np.ones(weight, np.float32) if isinstance(weight, int) else self._weights[weight]
        heads = x.reshape(-1, len(gains))
        size: Floats = np.sqrt(np.mean(heads * heads, axis=1, keepdims=True) + epsilon)
        return (heads / size * gains).reshape(x.shape)

    def layer_norm(self, x: Floats, weight: Vector, bias: Vector, epsilon: float) -> Floats:
        centred = x - x.mean(axis=1, keepdims=True)
        return self.rms_norm(centred, weight, epsilon) + self._weights[bias]

    def activate(self, function: Activation, x: Floats, factor: Floats | None = None) -> Floats:
        match function:
            case "silu" | "sigmoid":
                gate = _sigmoid(x)
            case "gelu_tanh":
                gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
            case "gelu":
                gate = (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))) / 2
            case "relu":
                gate = (x > 0).astype(np.float32)
        y = gate if function == "sigmoid" else x * gate
        return y if factor is None else y * factor

    def rope(self, x: Floats, rope: Rope) -> Floats:
        positions = np.array(self._plan.positions, np.float32)
        angles = positions[:, None, None] * np.array(rope.frequencies, np.float32)
        cos, sin = np.cos(angles) * rope.gain, np.sin(angles) * rope.gain
        heads, pairs = x.reshape(len(x), -1, rope.head_dim), len(rope.frequencies)
        first, second, rest = np.split(heads, [pairs, 2 * pairs], axis=2)
        turned = [first * cos - second * sin, second * cos + first * sin]
        return np.concatenate([*turned, rest], axis=2, dtype=np.float32).reshape(x.shape)

    def mix_heads(self, x: Floats, mix: HeadMix) -> Floats:
        centres, gains = mix.for_width(x.shape[1])
        heads = ((x - centres) * gains).reshape(len(x), -1, len(mix.matrix))
        return (heads @ mix.matrix).reshape(len(x), -1)

    def store_kv(self, keys: Floats, values: Floats, cache: Cache) -> None:
        heads = (cache.kv_heads, cache.head_dim)
        for rows, table in self._sequences(cache):
            for row in rows:
                block, slot = divmod(self._plan.positions[row], BLOCK_TOKENS)
                blank = np.zeros((2, BLOCK_TOKENS, *heads), np.float32)
                page = self._pages.setdefault((cache, table[block]), blank)
                page[0, slot] = _as_stored(keys[row].reshape(heads), cache.key_format)
                page[1, slot] = _as_stored(values[row].reshape(heads), cache.value_format)

    def attend(self, queries: Floats, cache: Cache, scale: float) -> Floats:
        out = np.empty_like(queries)
        for rows, table in self._sequences(cache):
            positions = np.array(self._plan.positions[rows.start : rows.stop])
            window = cache.window or positions[-1] + 1
            seen = np.arange(max(0, positions[0] + 1 - window), positions[-1] + 1)
            blocks = table[seen[0] // BLOCK_TOKENS : seen[-1] // BLOCK_TOKENS + 1]
            stored = np.concatenate([self._pages[cache, block] for block in blocks], axis=1)
            stored = stored[:, seen[0] % BLOCK_TOKENS :][:, : len(seen)]
            keys, values = stored.transpose(0, 2, 1, 3)[:, :, None]  # [kv head, 1, position, dim]
            heads = queries[rows].reshape(len(rows), cache.kv_heads, -1, cache.head_dim)
            scores = heads.transpose(1, 2, 0, 3) @ keys.swapaxes(2, 3) * scale
            ages = positions[:, None] - seen
            scores[..., (ages < 0) | (ages >= window)] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            mixed = weights / weights.sum(axis=-1, keepdims=True) @ values
            out[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1)
        return out

    def route(self, logits: Floats, routing: Routing) -> Floats:
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : routing.choices]
        weights = np.take_along_axis(shares, chosen, axis=1)
        weights /= (weights if routing.normalize else shares).sum(axis=1, keepdims=True)
        if routing.gains:
            weights *= self._weights[routing.gains][chosen]
        return np.concatenate([chosen, weights], axis=1, dtype=np.float32)

    def expert_linear(self, x: Floats, weights: Sequence[Matrix], routes: Floats) -> Floats:
        chosen = np.split(routes, 2, axis=1)[0].ravel().astype(int)
        x = np.repeat(x, len(chosen) // len(x), axis=0)
        out = np.empty((len(x), weights[0].rows), np.float32)
        for expert in set(chosen):
            out[chosen == expert] = self.linear(x[chosen == expert], weights[expert])
        return out

    def combine(self, x: Floats, routes: Floats) -> Floats:
        weights = np.split(routes, 2, axis=1)[1]
        total: Floats = np.einsum("tc,tcw->tw", weights, x.reshape(*weights.shape, -1))
        return total

    def delta_net(
        self, qkv: Floats, forgetting: Floats, writing: Floats, recurrence: Recurrence
    ) -> Floats:
        layer, weights, slots = recurrence, self._weights, self._plan.slot_pairs
        softplus = np.logaddexp(0, forgetting + weights[layer.biases])
        decays, strengths = np.exp(weights[layer.rates] * softplus), _sigmoid(writing)
        heads, keys_at = np.arange(layer.value_heads), layer.key_heads * layer.key_dim
        sharing = layer.value_heads // layer.key_heads
        key_heads = heads % layer.key_heads if layer.tiled else heads // sharing
        out = np.empty((len(qkv), layer.value_heads, layer.value_dim), np.float32)
        for index, (rows, _) in enumerate(self._sequences()):
            inputs = np.zeros((layer.filter.taps, qkv.shape[1]), np.float32)
            state = np.zeros((layer.value_heads, layer.key_dim, layer.value_dim), np.float32)
            if self._plan.positions[rows.start]:
                inputs, state = self._states[layer, slots[2 * index]]
            for row in rows:
                inputs = np.concatenate([inputs[1:], qkv[row, None]])
                mixed = self.activate("silu", np.sum(inputs * weights[layer.filter].T, axis=0))
                q, k, v = np.split(mixed, [keys_at, 2 * keys_at])
                q, k = (_unit(x.reshape(layer.key_heads, -1))[key_heads] for x in (q, k))
                state = state * decays[row, :, None, None]
                error = v.reshape(layer.value_heads, -1) - np.einsum("hk,hkv->hv", k, state)
                state = state + np.einsum("h,hk,hv->hkv", strengths[row], k, error)
                out[row] = np.einsum("hk,hkv->hv", q, state) / math.sqrt(layer.key_dim)
            self._states[layer, slots[2 * index + 1]] = inputs, state
        return out.reshape(len(out), -1)

    def logit_rows(self, x: Floats) -> Floats:
        return x[list(self._plan.logit_rows)]

    def _sequences(self, cache: Cache | None = None) -> Iterator[tuple[range, tuple[int, ...]]]:
        """Each one's rows, and its block table for this cache."""
        plan = self._plan
        blocks = plan.window_table if cache and cache.window else plan.blocks
        for rows, table in zip(
            pairwise(plan.row_offsets), pairwise(plan.block_offsets), strict=True
        ):
            yield range(*rows), blocks[slice(*table)]
