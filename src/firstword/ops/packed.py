"""Matrices in the kernels' layouts (csrc/kernels/layouts.h)."""

from dataclasses import dataclass, field

import numpy as np

from firstword.ops import _native, layouts
from firstword.ops.interface import Bytes, Floats, Matrix, Vector
from firstword.ops.isa import Isa

PANEL_ROWS = _native.LANES
MAX_HEAD_DIM, MAX_EXPERTS = _native.MAX_HEAD_DIM, _native.MAX_EXPERTS
MAX_STATE_DIM, MAX_TAPS = _native.MAX_STATE_DIM, _native.MAX_TAPS
FLOAT_LAYOUTS = ("f32", "f16", "bf16")


def panels_shape(layout: str, rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // PANEL_ROWS), _native.panel_bytes(_native.Layout[layout], columns)


@dataclass(frozen=True)
class PackedMatrix:
    layout: str
    rows: int
    columns: int
    panels: Bytes

    def _panels_for(self, first_row: int, rows: int) -> Bytes:
        return self.panels[first_row // PANEL_ROWS :][: -(-rows // PANEL_ROWS)]

    def part(self, first_row: int, rows: int) -> "PackedMatrix":
        """A view of these rows, which start at a panel's edge."""
        return PackedMatrix(self.layout, rows, self.columns, self._panels_for(first_row, rows))

    def fill(
        self,
        isa: Isa,
        first_row: int,
        rows: Bytes,
        float_type: str,
        importance: Floats | None = None,
    ) -> bool:
        """Packs rows of floats, from a panel's edge on. False if they are not finite."""
        types = _native.Layout[float_type], _native.Layout[self.layout]
        return isa.pack(rows, *types, importance, self._panels_for(first_row, len(rows)))

    def fill_codes(self, first_row: int, codes: layouts.Codes) -> bool:
        layouts.encode(self.layout, codes, self._panels_for(first_row, len(codes.quads)))
        return all(x is None or np.isfinite(x).all() for x in (codes.scales, codes.offsets))

    def native(self) -> _native.Matrix:
        return _native.Matrix(_native.Layout[self.layout], self.rows, self.columns, self.panels)

    def to_floats(self) -> Floats:
        """The weights that the panels stand for, decoded without the kernels."""
        if self.layout in FLOAT_LAYOUTS:
            columns = widen(self.panels, self.layout).reshape(len(self.panels), -1, PANEL_ROWS)
            whole = columns.swapaxes(1, 2).reshape(-1, self.columns)
        else:
            whole = layouts.decode(self.layout, self.panels)
        return np.ascontiguousarray(whole[: self.rows, : self.columns], np.float32)


def widen(data: Bytes, float_type: str) -> Floats:
    if float_type == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if float_type == "f16" else np.float32).astype(np.float32)


@dataclass
class Weights:
    matrices: dict[Matrix, PackedMatrix] = field(default_factory=dict)
    vectors: dict[Vector, Floats] = field(default_factory=dict)

    def is_quantized(self, matrix: Matrix) -> bool:
        return self.matrices[matrix].layout not in FLOAT_LAYOUTS

    @property
    def nbytes(self) -> int:
        matrices = sum(matrix.panels.nbytes for matrix in self.matrices.values())
        return matrices + sum(vector.nbytes for vector in self.vectors.values())
