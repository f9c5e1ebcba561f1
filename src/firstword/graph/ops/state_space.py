"""The two recurrent operations of Mamba-2. The first is also the mixer of LFM2's layers.

Under tensor parallelism every rank keeps their whole states; the projections around them are split.
"""

from dataclasses import dataclass

import numpy as np

from firstword.arrays import Floats
from firstword.graph.caches import Convolution, StateSpace
from firstword.graph.ops.base import CacheOp, ReferenceStep
from firstword.graph.ops.rows import sigmoid


@dataclass(frozen=True)
class Convolve(CacheOp):
    """Convolves each column with its own last few rows."""

    convolution: Convolution

    @property
    def layer_cache(self) -> Convolution:
        return self.convolution

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        layer, out = self.convolution, np.empty_like(x)
        for rows, history in step.states(layer):
            inputs = np.concatenate([history.reshape(-1, x.shape[1]), x[rows]])
            windows = np.lib.stride_tricks.sliding_window_view(inputs, layer.filter.taps, axis=0)
            out[rows] = np.sum(windows * step.weights[layer.filter], axis=2)
            history[:] = inputs[len(rows) :].ravel()
        if layer.bias:
            out += step.weights[layer.bias]
        return out * sigmoid(out) if layer.silu else out


@dataclass(frozen=True)
class Scan(CacheOp):
    """Mamba-2's selective scan. Its first input is x for each head, then B and C for each group."""

    space: StateSpace

    @property
    def layer_cache(self) -> StateSpace:
        return self.space

    def output_width(self, *widths: int) -> int:
        return self.space.heads * self.space.head_dim

    def reference(self, step: ReferenceStep, xbc: Floats, steps: Floats) -> Floats:
        layer, weights = self.space, step.weights
        steps = np.logaddexp(0, steps + weights[layer.biases])
        decays = np.exp(weights[layer.rates] * steps)
        x = xbc[:, : self.output_width()].reshape(len(xbc), layer.heads, layer.head_dim)
        by_group = xbc[:, self.output_width() :].reshape(len(xbc), 2, layer.groups, -1)
        b, c = np.repeat(by_group, layer.heads // layer.groups, axis=2).swapaxes(0, 1)
        out: Floats = x * weights[layer.skips][:, None]
        for rows, stored in step.states(layer):
            state = stored.reshape(layer.heads, layer.state_dim, layer.head_dim)
            for row in rows:
                state *= decays[row, :, None, None]
                state += np.einsum("h,hn,hd->hnd", steps[row], b[row], x[row])
                out[row] += np.einsum("hn,hnd->hd", c[row], state)
        return out.reshape(len(out), -1)
