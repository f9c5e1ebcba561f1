"""The row operations that choose a token's experts.

Their output, the routes, has the chosen experts' numbers, best first, and then their weights.
"""

from dataclasses import dataclass

import numpy as np

from firstword.arrays import Floats
from firstword.graph.ops.base import ReferenceStep, RowOp
from firstword.graph.ops.rows import sigmoid
from firstword.graph.weights import Vector


@dataclass(frozen=True)
class Routing(RowOp):
    choices: int
    normalize: bool = True  # so that the chosen weights sum to 1

    def output_width(self, *widths: int) -> int:
        return 2 * self.choices


@dataclass(frozen=True)
class Route(Routing):
    """Chooses the experts that are likeliest under a softmax, which also gives their weights."""

    gains: Vector | None = None  # these multiply each expert's weight

    def reference(self, step: ReferenceStep, logits: Floats) -> Floats:
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : self.choices]
        weights = np.take_along_axis(shares, chosen, axis=1)
        weights /= (weights if self.normalize else shares).sum(axis=1, keepdims=True)
        if self.gains:
            weights *= step.weights[self.gains][chosen]
        return np.concatenate([chosen, weights], axis=1, dtype=np.float32)


@dataclass(frozen=True, kw_only=True)
class SigmoidRoute(Routing):
    """DeepSeek-V3's routing: an expert's weight is the sigmoid of its logit.

    Neighbouring experts form `groups` groups. Only the `kept_groups` whose two best experts score
    highest are chosen from.
    """

    biases: Vector | None = None  # these sway the choice of experts, but not their weights
    groups: int = 1
    kept_groups: int = 1
    epsilon: float = 1e-20  # added to the sum that normalizes the weights
    gain: float = 1.0  # multiplies all the weights

    def reference(self, step: ReferenceStep, logits: Floats) -> Floats:
        shares = sigmoid(logits)
        scores = shares + (step.weights[self.biases] if self.biases else 0)
        grouped = scores.reshape(len(scores), self.groups, -1)
        totals = np.sort(grouped, axis=2)[..., -2:].sum(axis=2)
        dropped = np.argsort(-totals, axis=1, kind="stable")[:, self.kept_groups :]
        grouped[np.arange(len(scores))[:, None], dropped] = -np.inf
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : self.choices]
        weights = np.take_along_axis(shares, chosen, axis=1)
        if self.normalize:
            weights /= weights.sum(axis=1, keepdims=True) + self.epsilon
        return np.concatenate([chosen, weights * self.gain], axis=1, dtype=np.float32)
