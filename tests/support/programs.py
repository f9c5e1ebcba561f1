"""Runs a few operations on the kernels and on the NumPy reference."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from firstword.checkpoint.gguf.blocks import KEPT
from firstword.ops.interface import Filter, Matrix, Vector
from firstword.ops.packed import PackedMatrix, Weights, panels_shape
from firstword.ops.pages import allocate
from firstword.ops.program import Program
from firstword.ops.reference import ReferenceMemory, ReferenceOps
from firstword.ops.tracer import trace
from firstword.step import Pools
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
        name, shape = f"v{len(self.weights.vectors)}", np.shape(values)
        vector = Filter(name, shape[0], taps=shape[1]) if shape[1:] else Vector(name, shape[0])
        self.weights.vectors[vector] = np.array(values, np.float32)
        return vector

    def run(self, body, rows, start=0, chunk=256):
        """(ours, reference)"""

        def forward(ops):
            return ops.logit_rows(body(ops))

        traced, table = trace(forward), range((start + rows) // 16 + 1)
        memory = allocate(traced.caches, traced.recurrences, Pools(len(table), 0, len(table), 2))
        for array in (*memory.pages.values(), *memory.states.values()):
            array.view(np.uint8)[:] = 0xFF  # NaN, which must not leak from unused slots
        program = Program(
            trace(forward, self.weights.is_quantized).calls,
            self.weights,
            memory,
            self.isa,
            threads=3,
        )
        floats = {m: packed.to_floats() for m, packed in self.weights.matrices.items()}
        ours, reference, reference_memory = [], [], ReferenceMemory()
        for first in range(0, rows, chunk):
            plan = plan_for([(range(first, min(rows, first + chunk)), start + first, table)])
            turn = first // chunk
            plan = replace(plan, slots=(turn // 2 % 2, (turn + 1) // 2 % 2))  # stays, then moves
            for cache, pages in memory.pages.items():  # as if given back
                if cache.window:
                    pages[: max(0, first + 1 - cache.window) // 16] = 0xFF
            ours += [row.copy() for row in program.run(plan)]
            ops = ReferenceOps(floats | self.weights.vectors, reference_memory, plan)
            reference += list(forward(ops))
        return np.array(ours), np.array(reference)
