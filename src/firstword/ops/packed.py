"""Matrices in the kernels' layouts (csrc/kernels/layouts.h)."""

from dataclasses import dataclass, field

import numpy as np

from firstword.ops import _native
from firstword.ops.interface import Bytes, Floats, Matrix, Vector
from firstword.ops.isa import Isa

PANEL_ROWS = _native.LANES
MAX_HEAD_DIM = _native.MAX_HEAD_DIM
FLOAT_LAYOUTS = ("f32", "f16", "bf16")


def panels_shape(layout: str, rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // PANEL_ROWS), _native.panel_bytes(_native.Layout[layout], columns)


@dataclass(frozen=True)
class PackedMatrix:
    layout: str
    rows: int
    columns: int
    panels: Bytes

    def fill(self, isa: Isa, first_row: int, rows: Bytes, float_type: str) -> bool:
        """Packs rows of floats, from a panel's edge on. False if they are not finite."""
        first = first_row // PANEL_ROWS
        panels = self.panels[first : first + -(-len(rows) // PANEL_ROWS)]
        return isa.pack(rows, _native.Layout[float_type], _native.Layout[self.layout], panels)

    def native(self) -> _native.Matrix:
        return _native.Matrix(_native.Layout[self.layout], self.rows, self.columns, self.panels)

    def to_floats(self) -> Floats:
        """The weights that the panels stand for, decoded without the kernels."""
        count = len(self.panels)
        if self.layout == "q8":
            pairs = self.panels.reshape(count, -1, 64 + 2 * 512)
            scales = pairs[..., :64].view(np.float16).reshape(count, -1, 1, PANEL_ROWS, 1)
            codes = pairs[..., 64:].reshape(count, -1, 8, PANEL_ROWS, 4)
            by_row = ((codes.astype(np.float32) - 128) * scales).transpose(0, 3, 1, 2, 4)
        else:
            by_row = widen(self.panels, self.layout).reshape(count, -1, PANEL_ROWS).swapaxes(1, 2)
        whole = by_row.reshape(count * PANEL_ROWS, -1)
        return np.ascontiguousarray(whole[: self.rows, : self.columns], np.float32)


def widen(data: Bytes, float_type: str) -> Floats:
    if float_type == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if float_type == "f16" else np.float32).astype(np.float32)


@dataclass
class Weights:
    matrices: dict[Matrix, PackedMatrix] = field(default_factory=dict)
    vectors: dict[Vector, Floats] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        matrices = sum(matrix.panels.nbytes for matrix in self.matrices.values())
        return matrices + sum(vector.nbytes for vector in self.vectors.values())
