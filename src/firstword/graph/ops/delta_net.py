"""Gated DeltaNet, the recurrent layer of Qwen3.5."""

import math
from dataclasses import dataclass

import numpy as np

from firstword.arrays import Floats
from firstword.graph.caches import Recurrence
from firstword.graph.ops.base import CacheOp, ReferenceStep
from firstword.graph.ops.rows import sigmoid


@dataclass(frozen=True)
class DeltaNet(CacheOp):
    """Runs a causal convolution of queries, keys and values, and then the gated delta rule.

    Under tensor parallelism every rank keeps the whole state; the projections around it are split.
    """

    recurrence: Recurrence

    @property
    def layer_cache(self) -> Recurrence:
        return self.recurrence

    def output_width(self, *widths: int) -> int:
        return self.recurrence.value_heads * self.recurrence.value_dim

    def reference(
        self, step: ReferenceStep, qkv: Floats, forgetting: Floats, writing: Floats
    ) -> Floats:
        layer, weights = self.recurrence, step.weights
        softplus = np.logaddexp(0, forgetting + weights[layer.biases])
        decays, strengths = np.exp(weights[layer.rates] * softplus), sigmoid(writing)
        heads, key_width = np.arange(layer.value_heads), layer.key_heads * layer.key_dim
        sharing = layer.value_heads // layer.key_heads
        key_heads = heads % layer.key_heads if layer.tiled else heads // sharing
        out = np.empty((len(qkv), layer.value_heads, layer.value_dim), np.float32)
        for rows, stored in step.states(layer):
            inputs = stored[: layer.filter.size].reshape(layer.filter.taps, -1)
            state = stored[layer.filter.size :].reshape(layer.value_heads, layer.key_dim, -1)
            for row in rows:
                inputs = np.concatenate([inputs[1:], qkv[row, None]])
                mixed = np.sum(inputs * weights[layer.filter].T, axis=0)
                q, k, v = np.split(mixed * sigmoid(mixed), [key_width, 2 * key_width])
                q, k = (_unit(x.reshape(layer.key_heads, -1))[key_heads] for x in (q, k))
                state = state * decays[row, :, None, None]
                error = v.reshape(layer.value_heads, -1) - np.einsum("hk,hkv->hv", k, state)
                state = state + np.einsum("h,hk,hv->hkv", strengths[row], k, error)
                out[row] = np.einsum("hk,hkv->hv", q, state) / math.sqrt(layer.key_dim)
            stored[:] = np.concatenate([inputs.ravel(), state.ravel()])
        return out.reshape(len(out), -1)


def _unit(x: Floats) -> Floats:
    scaled: Floats = x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6)
    return scaled
