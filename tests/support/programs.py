"""Runs graphs with made-up weights on the kernels and on the NumPy reference."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from firstword.checkpoint.gguf.blocks import KEPT
from firstword.checkpoint.settings import Settings
from firstword.devices.cpu.device import CpuDevice, ThreadPool
from firstword.devices.reference import ReferenceDevice
from firstword.graph.caches import cache_groups
from firstword.graph.layouts import PANEL_ROWS, panels_shape
from firstword.graph.packed import PackedMatrix, Weights
from firstword.graph.tracer import trace
from firstword.graph.weights import Filter, Matrix, Vector
from firstword.models import build_model
from firstword.step import BLOCK_TOKENS
from support.checkpoints import FAMILIES, VOCAB
from support.gguf_files import random_blocks
from support.logits import plan_for

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


GGUF_TYPES = {"q6k": "q6_k", "q5": "q5_0", "q4": "q4_0", "q4k": "q4_k"}
GGUF_TYPES |= {"q5_offset": "q5_1", "q5k": "q5_k", "q3k": "q3_k", "q2k": "q2_k", "table": "nvfp4"}
GGUF_TYPES |= {kind: kind for kind in ("iq4_nl", "iq4_xs", "mxfp4")}
LAYOUTS = [*DTYPES, "q8", "q4_offset", *GGUF_TYPES]


def pack_blocks(kind, blocks, columns):
    """Packs GGUF's quantization blocks, or returns None if their scales are not finite."""
    layout, unpack = KEPT[kind]
    panels = np.empty(panels_shape(layout, len(blocks), columns), np.uint8)
    packed = PackedMatrix(layout, len(blocks), columns, panels)
    return packed if packed.fill_codes(0, unpack(blocks)) else None


def pack(isa, values, layout, importance=None):
    """The layouts that only GGUF files fill get random blocks instead of `values`."""
    if importance is None:
        importance = np.ones(values.shape[1], np.float32)
    if layout in GGUF_TYPES:
        kind = GGUF_TYPES[layout]
        packed = pack_blocks(kind, random_blocks(kind, *values.shape), values.shape[1])
        assert packed.layout == layout
        return packed
    float_type = layout if layout in DTYPES else "f32"
    rows = np.ascontiguousarray(values, DTYPES[float_type]).view(np.uint8)
    panels = np.empty(panels_shape(layout, *values.shape), np.uint8)
    packed = PackedMatrix(layout, *values.shape, panels)
    assert isa.pack(rows, float_type, layout, importance, panels)
    return packed


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def family_graph(family, **overrides):
    """The graph of a family's tiny model, built from its config alone."""
    config = {"model_type": family.split()[0], "vocab_size": VOCAB, "num_experts_per_tok": 2}
    config |= FAMILIES[family] | overrides
    return trace(build_model(Settings(config, family)).forward)


def random_weights(isa, graph, layout="f32"):
    weights, rng = Weights(), np.random.default_rng(0)
    for weight in graph.weights:
        values = rng.normal(0, 0.1, (weight.rows, *weight.stored_shape[1:])).astype(np.float32)
        if isinstance(weight, Matrix):
            weights.matrices[weight] = pack(isa, values, "f32" if weight.keep_floats else layout)
        else:
            weights.vectors[weight] = -np.exp(values) if "A_log" in weight.name else 1 + values
    return weights


def cpu(isa, threads=3):
    return CpuDevice(isa, ThreadPool(threads))


def reference(isa):
    return ReferenceDevice(isa, ThreadPool(1))


def sized_groups(graph, blocks=20, states=2):
    return [
        replace(group, num_blocks=states if group.kind == "state" else blocks)
        for group in cache_groups(graph.caches)
    ]


def poison(runner, group, count):
    """Fills a group's first blocks with NaN, which must not leak from what is unused."""
    blocks = range(count)
    runner.write_blocks(group, blocks, np.full_like(runner.read_blocks(group, blocks), 0xFF))


class Bench:
    """Inputs enter as embedding tables, with token i at position `start` + i."""

    def __init__(self, isa, device=None):
        self.isa, self.device, self.weights = isa, device or cpu(isa), Weights()

    def matrix(self, values, layout="f32"):
        matrix = Matrix(f"m{len(self.weights.matrices)}", len(values), columns=values.shape[1])
        self.weights.matrices[matrix] = pack(self.isa, values, layout)
        return matrix

    def table(self, values):
        """An f32 matrix that may hold NaN and infinities, which packing refuses."""
        matrix = self.matrix(np.zeros_like(values))
        padded = np.pad(values, ((0, -len(values) % PANEL_ROWS), (0, 0)))
        panels = self.weights.matrices[matrix].panels.view(np.float32)
        panels[:] = padded.reshape(len(panels), PANEL_ROWS, -1).mT.reshape(panels.shape)
        return matrix

    def vector(self, values):
        name, shape = f"v{len(self.weights.vectors)}", np.shape(values)
        vector = Filter(name, shape[0], taps=shape[1]) if shape[1:] else Vector(name, shape[0])
        self.weights.vectors[vector] = np.array(values, np.float32)
        return vector

    def run(self, body, rows, start=0, chunk=256, rewrite=lambda graph: graph):
        """Returns the outputs of the kernels, and those of the reference."""
        graph = rewrite(trace(lambda ops: ops.logit_rows(body(ops))))
        table = range((start + rows) // BLOCK_TOKENS + 1)
        groups = sized_groups(graph, len(table))
        native = self.device.compile(graph, self.weights, groups)
        in_numpy = reference(self.isa).compile(graph, self.weights, groups)
        for index, group in enumerate(groups):
            poison(native, index, group.num_blocks)
        ours, expected = [], []
        for turn, first in enumerate(range(0, rows, chunk)):
            span = range(first, min(rows, first + chunk)), start + first, table
            states = turn // 2 % 2, (turn + 1) // 2 % 2  # the state stays, and then moves
            plan = plan_for(groups, [span], [states])
            for index, group in enumerate(groups):
                if group.window:  # as if the blocks before the window had been given back
                    poison(native, index, max(0, first + 1 - group.window) // BLOCK_TOKENS)
            ours += [row.copy() for row in native.outputs(plan)]
            expected += in_numpy.outputs(plan)
        return np.array(ours), np.array(expected)
