"""A model's weights in memory: matrices in their packed layouts, and vectors as floats."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.graph import layouts
from firstword.graph.graph import Graph
from firstword.graph.layouts import FLOAT_LAYOUTS, PANEL_ROWS, panels_shape
from firstword.graph.weights import Matrix, Vector, find_wholes
from firstword.hardware import reserve


@dataclass(frozen=True)
class PackedMatrix:
    layout: str
    rows: int
    columns: int
    panels: Bytes

    def part(self, first_row: int, rows: int) -> "PackedMatrix":
        """Gives a view of these rows, which must start at a panel's edge."""
        panels = self.panels[first_row // PANEL_ROWS :][: -(-rows // PANEL_ROWS)]
        return replace(self, rows=rows, panels=panels)

    def fill_codes(self, first_row: int, codes: layouts.Codes) -> bool:
        """Packs rows that are already quantized. Returns whether their scales are finite."""
        layouts.encode(self.layout, codes, self.part(first_row, len(codes.quads)).panels)
        return codes.are_finite

    def to_floats(self) -> Floats:
        """Decodes the panels without the kernels."""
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


def packed_bytes(layouts: Mapping[Matrix, str]) -> int:
    return sum(math.prod(panels_shape(to, m.rows, m.columns)) for m, to in layouts.items())


def lay_out(layouts: Mapping[Matrix, str], memory: Bytes) -> dict[Matrix, PackedMatrix]:
    """Places the matrices in `memory` one after another, in the order in which they are given."""
    matrices = {}
    for matrix, layout in layouts.items():
        shape = panels_shape(layout, matrix.rows, matrix.columns)
        panels, memory = memory[: math.prod(shape)].reshape(shape), memory[math.prod(shape) :]
        matrices[matrix] = PackedMatrix(layout, matrix.rows, matrix.columns, panels)
    return matrices


def layouts_in(graph: Graph, layouts: Mapping[Matrix, str]) -> dict[Matrix, str]:
    """The layouts of the matrices that must be held for a graph that uses parts of these.

    A matrix that lies within another of the graph, as a tied output layer may, is left out.
    """
    held = dict.fromkeys(find_wholes(graph.matrices, graph.matrices).values())
    return {part: layouts[whole] for part, whole in find_wholes(held, layouts).items()}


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

    def view_for(self, graph: Graph) -> "Weights":
        """Gives the parts that a rank's graph uses, without copying them."""
        vectors = {
            part: self.vectors[whole][part.first_row - whole.first_row :][: part.rows]
            for part, whole in find_wholes(graph.vectors, self.vectors).items()
        }
        return Weights(_parts(graph.matrices, self.matrices), vectors)

    def copy_for(self, graph: Graph) -> "Weights":
        """Copies the parts that a rank's graph uses into new memory, which is on its NUMA node."""
        held = layouts_in(graph, {matrix: own.layout for matrix, own in self.matrices.items()})
        copies = lay_out(held, reserve(packed_bytes(held)))
        for matrix, original in _parts(held, self.matrices).items():
            copies[matrix].panels[:] = original.panels
        return Weights(copies, self.vectors).view_for(graph)


def _parts(
    parts: Iterable[Matrix], matrices: Mapping[Matrix, PackedMatrix]
) -> dict[Matrix, PackedMatrix]:
    return {
        part: matrices[whole].part(part.first_row - whole.first_row, part.rows)
        for part, whole in find_wholes(parts, matrices).items()
    }
