"""The operation that adds LoRA adapters to a product, and the way that it keeps their weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from firstword.arrays import Floats, Ints
from firstword.graph.layouts import PANEL_ROWS
from firstword.graph.ops.base import ReferenceStep, RowOp
from firstword.graph.ops.split_rules import ByColumn, SplitRule

MAX_RANK = 1024
_RANK_GROUP = 4  # the CPU's kernel takes this many rows of an adapter at a time

Halves = NDArray[np.uint16]  # the bits of f16 numbers, in rows that are padded to whole vectors


class LowRank(NamedTuple):
    """One adapter's change to one matrix, which is `scale * up.T @ down`."""

    down: Floats  # [rank, input]
    up: Floats  # [rank, output]
    scale: float


@dataclass(frozen=True)
class AdapterSlots(RowOp):
    """Gives the slot of each expert that a token chose: adapter * num_experts + expert."""

    num_experts: int

    def output_width(self, *widths: int) -> int:
        return widths[0] // 2

    def reference(self, step: ReferenceStep, routes: Floats) -> Floats:
        adapters = np.array(step.plan.adapters or [0] * len(routes), np.float32)
        return adapters[:, None] * self.num_experts + routes[:, : routes.shape[1] // 2]


@dataclass(frozen=True, eq=False)
class Adapt(RowOp):
    """Adds to y, the output of a product with x, the low-rank term of each row's own adapter.

    Slot i owns the rows starts[i]:starts[i + 1] of `down`, `up` and `gains`. If it owns none, y
    stays as it is. So a step reads only the adapters that it uses. A row's slot is its adapter's
    number, except among experts, where a third input gives it.
    """

    starts: Ints
    down: Halves
    up: Halves
    gains: Floats
    in_head: bool = False
    rows_per_input: int = 1  # a GPU keeps one row of x for all of a token's experts

    @classmethod
    def of(cls, changes: Sequence[LowRank | None], in_head: bool = False) -> Self:
        """Packs the change of each slot. At least one of them must not be None."""
        downs, ups, gains, starts = [], [], [], [0]
        for change in changes:
            if change:
                down, down_gains = _as_halves(change.down)
                up, up_gains = _as_halves(change.up)
                downs.append(down)
                ups.append(up)
                gains.append(change.scale * down_gains * up_gains)
            starts.append(sum(map(len, gains)))
        return cls(
            starts=np.array(starts, np.int32),
            down=np.concatenate(downs),
            up=np.concatenate(ups),
            gains=np.concatenate(gains).astype(np.float32),
            in_head=in_head,
        )

    @property
    def slots(self) -> int:
        return len(self.starts) - 1

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes

    @property
    def split_rule(self) -> SplitRule:
        return ByColumn(inputs=1)

    def for_columns(self, columns: range) -> Self:
        own = self.up[:, columns.start : columns.stop]
        return replace(self, up=np.pad(own, [(0, 0), (0, -len(columns) % PANEL_ROWS)]))

    def reference(
        self, step: ReferenceStep, y: Floats, x: Floats, expert_slots: Floats | None = None
    ) -> Floats:
        plan, out = step.plan, y.copy()
        slots = np.array(plan.adapters or [0] * len(plan.tokens))
        if expert_slots is not None:
            slots = expert_slots.ravel().astype(int)
        elif self.in_head:
            slots = slots[list(plan.logit_rows)]
        for slot in set(slots[slots < self.slots].tolist()):
            own, rows = slice(*self.starts[slot : slot + 2]), slots == slot
            down = self.down[own, : x.shape[1]].view(np.float16).astype(np.float32)
            up = self.up[own, : y.shape[1]].view(np.float16).astype(np.float32)
            out[rows] += (x[rows] @ down.T * self.gains[own]) @ up
        return out


def _as_halves(rows: Floats) -> tuple[Halves, NDArray[np.float64]]:
    """Gives the rows as f16, with the power of two by which each must then be multiplied.

    Each row's largest number is brought near 1 first, since trained ones may be too small for f16.
    """
    padded = np.pad(rows, [(0, -len(rows) % _RANK_GROUP), (0, -rows.shape[1] % PANEL_ROWS)])
    _, exponents = np.frexp(np.abs(padded).max(axis=1))
    halves = np.ldexp(padded, -exponents[:, None]).astype(np.float16, order="C")
    return halves.view(np.uint16), np.ldexp(1.0, exponents)
