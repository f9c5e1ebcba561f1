"""Runs a few operations on the kernels and on the NumPy reference."""

import ml_dtypes
import numpy as np

from firstword.checkpoint.gguf.blocks import KEPT
from firstword.ops.interface import Matrix, Vector
from firstword.ops.packed import PackedMatrix, Weights, panels_shape
from firstword.ops.pages import allocate_pages
from firstword.ops.program import Program
from firstword.ops.reference import ReferenceOps
from firstword.ops.tracer import trace
from support.gguf_files import random_blocks
from support.logits import plan_for

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


GGUF_TYPES = {"q6k": "q6_k", "q5": "q5_0", "q4": "q4_0", "q4k": "q4_k"}


def pack(isa, values, layout, importance=None):
    """The layouts that only GGUF files fill get random blocks instead of `values`."""
    if importance is None:
        importance = np.ones(values.shape[1], np.float32)
    if layout in GGUF_TYPES:
        kind = GGUF_TYPES[layout]
        packed = PackedMatrix(
            layout, *values.shape, np.empty(panels_shape(layout, *values.shape), np.uint8)
        )
        assert packed.fill_codes(0, KEPT[kind][1](random_blocks(kind, *values.shape)))
        return packed
    float_type = layout if layout in DTYPES else "f32"
    rows = np.ascontiguousarray(values, DTYPES[float_type]).view(np.uint8)
    panels = np.empty(panels_shape(layout, *values.shape), np.uint8)
    packed = PackedMatrix(layout, *values.shape, panels)
    assert packed.fill(isa, 0, rows, float_type, importance)
    return packed


class Bench:
    """Inputs enter as embedding tables, with token i at position `start` + i."""

    def __init__(self, isa):
        self.isa, self.weights = isa, Weights()

    def matrix(self, values, layout="f32"):
        matrix = Matrix(f"m{len(self.weights.matrices)}", len(values), columns=values.shape[1])
        self.weights.matrices[matrix] = pack(self.isa, values, layout)
        return matrix

    def vector(self, values):
        vector = Vector(f"v{len(self.weights.vectors)}", len(values))
        self.weights.vectors[vector] = np.array(values, np.float32)
        return vector

    def run(self, body, rows, start=0, chunk=256):
        """(ours, reference)"""

        def forward(ops):
            return ops.logit_rows(body(ops))

        caches = trace(forward).caches
        table = range((start + rows) // 16 + 1) if caches else [0] * ((start + rows) // 16 + 1)
        pages = allocate_pages(caches, len(table)) if caches else {}
        for page in pages.values():
            page[:] = 0xFF  # NaN, which must not leak from unused slots
        program = Program(forward, self.weights, pages, self.isa, threads=3)
        floats = {m: packed.to_floats() for m, packed in self.weights.matrices.items()}
        ours, reference, reference_pages = [], [], {}
        for first in range(0, rows, chunk):
            plan = plan_for([(range(first, min(rows, first + chunk)), start + first, table)])
            ours += [row.copy() for row in program.run(plan)]
            ops = ReferenceOps(floats | self.weights.vectors, reference_pages, plan)
            reference += list(forward(ops))
        return np.array(ours), np.array(reference)
