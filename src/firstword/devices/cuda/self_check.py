"""Digests what a device makes of a small graph, so that a GPU can be held against the CPU.

One graph has every row operation, and each weight layout and kind of cache that a model uses.
Another is one long product, for each tile that the model's products may take.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.devices.device import Runner
from firstword.graph.caches import Convolution, KVCache, Recurrence, StateSpace, cache_groups
from firstword.graph.graph import Graph
from firstword.graph.layouts import panels_shape
from firstword.graph.ops.adapters import Adapt
from firstword.graph.ops.attention import Attention
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Concatenate, Constant, Repeat
from firstword.graph.ops.control import Pooling, Select
from firstword.graph.ops.delta_net import DeltaNet
from firstword.graph.ops.products import ExpertLinear
from firstword.graph.ops.routing import Route, SigmoidRoute
from firstword.graph.ops.rows import Activation, Clamp, ClampedGLU, MixHeads, PositionGain, SoftCap
from firstword.graph.ops.state_space import Convolve, Scan
from firstword.graph.packed import PackedMatrix, Weights
from firstword.graph.tracer import Ops, Rope, trace
from firstword.graph.weights import Filter, Matrix, Vector
from firstword.step import ROPE_SHIFTS, CacheGroup, Draw, GivenRows, StepPlan, blocks_for

Compile = Callable[[Graph, Weights, Sequence[CacheGroup]], Runner]

_WIDTH = 96
_LONG_PRODUCT_COLUMNS = 4200
# There is a chunk for each kind of attention. The first crosses the edge of a span.
_CHUNKS = [range(250, 260), range(260, 267), range(267, 268)]
_DRAW = Draw(temperature=1.5, top_k=50, top_p=0.95, key=1, top_logprobs=2)


@dataclass(frozen=True)
class Needs:
    """What decides the kernels of a model."""

    layouts: tuple[str, ...]
    # Each cache has one KV head, for so many query heads. The number is the cap on their scores.
    attention: tuple[tuple[KVCache, int, float], ...] = ()
    states: tuple[tuple[int, int], ...] = ()  # the sizes of a recurrent head's keys and values
    state_spaces: tuple[tuple[int, int], ...] = ()  # the sizes of a Mamba-2 head and its state
    has_convolutions: bool = False
    has_experts: bool = False

    @classmethod
    def of(cls, graph: Graph, weights: Weights) -> "Needs":
        attention = dict.fromkeys(
            (
                replace(op.cache, layer=0, kv_heads=1),
                call.output.width // op.cache.head_dim // op.cache.kv_heads,
                op.soft_cap,
            )
            for op, call in graph.calls_of(Attention)
        )
        layers = [op.recurrence for op, _ in graph.calls_of(DeltaNet)]
        spaces = {(op.space.head_dim, op.space.state_dim) for op, _ in graph.calls_of(Scan)}
        return cls(
            layouts=tuple(sorted({weights.matrices[m].layout for m in graph.matrices} or {"q8"})),
            attention=tuple(attention),
            states=tuple(sorted({(layer.key_dim, layer.value_dim) for layer in layers})),
            state_spaces=tuple(sorted(spaces)),
            has_convolutions=any(graph.calls_of(Convolve)),
            has_experts=any(graph.calls_of(ExpertLinear)),
        )


def _noise(*shape: int) -> Bytes:
    """Gives fixed random bytes that are moderate numbers as codes, f16, bf16 or f32 alike."""
    data = hashlib.shake_128(repr(shape).encode()).digest(math.prod(shape))
    return (np.frombuffer(data, np.uint16) & 0x83FF | 0x3800).view(np.uint8).reshape(shape)


class _Model:
    def __init__(self, needs: Needs) -> None:
        self._needs, self.weights = needs, Weights()

    def _matrix(self, rows: int, columns: int, layout: str | None = None) -> Matrix:
        layout = layout or self._needs.layouts[-1]
        matrix = Matrix(f"matrix {len(self.weights.matrices)}", rows, columns=columns)
        panels = _noise(*panels_shape(layout, rows, columns))
        if layout == "mxfp4":  # It reads single bytes as exponents, which must not overflow.
            panels &= 0x7F
        self.weights.matrices[matrix] = PackedMatrix(layout, rows, columns, panels)
        return matrix

    def _floats(self, *shape: int) -> Floats:
        return _noise(*shape[:-1], 2 * shape[-1]).view(np.float16).astype(np.float32)

    def _vector(self, size: int) -> Vector:
        vector = Vector(f"vector of {size}", size)
        self.weights.vectors[vector] = self._floats(size)
        return vector

    def _project(self, ops: Ops, x: Value, width: int = _WIDTH, layout: str | None = None) -> Value:
        y = ops.linear(x, self._matrix(width, x.width, layout))
        return ops.rms_norm(y, self._vector(width), 1e-12)

    def forward(self, ops: Ops) -> Value:
        needs, gains = self._needs, self._vector(_WIDTH)
        x = ops.layer_norm(ops.embed(self._matrix(_WIDTH, _WIDTH)), gains, gains, 1e-12)
        for function in get_args(Activation):
            x = ops.add(x, ops.scale(ops.activate(function, x, x), 0.1))
        x = ops.apply(Clamp(-4, 4), ops.apply(SoftCap(5), x))
        x = ops.rope(x, Rope((1, 0.1, 0.01, 0.001), axes=(0, 1, 2, 0)))
        x = ops.apply(ClampedGLU(1.7, 2), x, ops.apply(Constant(gains)))
        x = ops.multiply(ops.apply(PositionGain(0.1, 128)), x)
        repeated = ops.apply(Repeat(2), ops.columns(x, 0, 1, 4))
        x = ops.apply(Concatenate(3), ops.columns(x, 1, 1, 2), repeated)
        centres, factors = self._floats(2, _WIDTH)
        x = ops.apply(MixHeads(centres, factors, self._floats(32, 32)), x)
        halves = _noise(8, 2 * _WIDTH).view(np.uint16)
        x = ops.apply(Adapt(np.array([0, 8], np.int32), halves, halves, self._floats(8)), x, x)
        parts = [self._project(ops, x, layout=layout) for layout in needs.layouts]
        parts += [self._attend(ops, x, *each) for each in needs.attention]
        parts += [self._recur(ops, x, *sizes) for sizes in needs.states]
        parts += [self._scan(ops, x, *sizes) for sizes in needs.state_spaces]
        if needs.has_convolutions:
            layer = Convolution(filter=self._filter(_WIDTH), bias=gains, silu=True)
            parts.append(ops.apply(Convolve(layer), x))
        if needs.has_experts:
            experts = [self._matrix(_WIDTH, _WIDTH) for _ in range(4)]
            for routing in Route(2), SigmoidRoute(2, biases=self._vector(4), groups=2):
                routes = ops.route(ops.columns(x, 1, 4, _WIDTH), routing)
                products = ops.expert_linear(x, experts, routes, [gains] * 4)
                parts.append(ops.combine(products, routes))
            parts.append(ops.head_linear(x, [self._matrix(8, _WIDTH // 3) for _ in range(3)]))
        for part in parts:
            x = ops.add(x, self._project(ops, part))
        is_encoder = any(cache.bidirectional for cache, *_ in needs.attention)
        return self._project(ops, ops.apply(Pooling("mean") if is_encoder else Select(), x))

    def long_product(self, ops: Ops) -> Value:
        x = ops.embed(self._matrix(16, _LONG_PRODUCT_COLUMNS))
        return ops.logit_rows(ops.linear(x, self._matrix(40, x.width)))

    def _attend(self, ops: Ops, x: Value, cache: KVCache, heads: int, soft_cap: float) -> Value:
        stored = self._project(ops, x, cache.head_dim)
        ops.store_kv(stored, stored, cache)
        queries = self._project(ops, x, heads * cache.head_dim)
        biases = self._filter(heads, taps=2 * _CHUNKS[-1].stop + 1) if cache.bidirectional else None
        return ops.attend(queries, cache, 0.01, soft_cap, self._vector(heads), biases)

    def _filter(self, channels: int, taps: int = 4) -> Filter:
        weights = Filter(f"filter {len(self.weights.vectors)}", channels, taps=taps)
        self.weights.vectors[weights] = self._floats(channels, taps)
        return weights

    def _scan(self, ops: Ops, x: Value, head_dim: int, state_dim: int) -> Value:
        one, sizes = self._vector(1), {"head_dim": head_dim, "state_dim": state_dim}
        layer = StateSpace(heads=1, groups=1, **sizes, rates=one, biases=one, skips=one)
        steps = ops.apply(SoftCap(1), ops.columns(x, 0, 1, _WIDTH))
        return ops.apply(Scan(layer), self._project(ops, x, head_dim + 2 * state_dim), steps)

    def _recur(self, ops: Ops, x: Value, key_dim: int, value_dim: int) -> Value:
        taps = self._filter(2 * key_dim + value_dim)
        one, gate = self._vector(1), ops.columns(x, 0, 1, _WIDTH)
        sizes = {"key_heads": 1, "value_heads": 1, "key_dim": key_dim, "value_dim": value_dim}
        layer = Recurrence(**sizes, tiled=False, filter=taps, rates=one, biases=one)
        gate = ops.apply(SoftCap(1), gate)
        return ops.delta_net(self._project(ops, x, taps.rows), gate, gate, layer)


def digest(subject: Needs | str, compile_graph: Compile) -> bytes:
    """Hashes a device's outputs for a model's needs, or for the long product in one layout."""
    if isinstance(subject, Needs):
        model, chunks = _Model(subject), _CHUNKS
        graph = trace(model.forward)
    else:
        model, chunks = _Model(Needs(layouts=(subject,))), [range(4)]
        graph = trace(model.long_product)
    blocks = range(blocks_for(chunks[-1].stop))
    groups = [replace(group, num_blocks=len(blocks)) for group in cache_groups(graph.caches)]
    runner, found = compile_graph(graph, model.weights, groups), hashlib.sha256()
    for group in range(len(groups)):
        block_bytes = runner.read_blocks(group, []).shape[1]
        runner.write_blocks(group, blocks, _noise(len(blocks), block_bytes))
    for chunk in chunks:
        plan = StepPlan.side_by_side(groups, [range(len(chunk))], chunk.start, range(len(chunk)))
        shifts = GivenRows(ROPE_SHIFTS, 0, np.array([[-1, -2, -3]], np.float32))
        ahead = plan.logit_rows[::-1] if graph.image_rows else ()
        plan = replace(plan, given=[shifts], rows_ahead=ahead)
        for row in runner.outputs(plan):
            found.update(row.tobytes())
    if isinstance(subject, Needs):
        found.update(repr(runner.run(replace(plan, draws=[_DRAW]))).encode())
    return found.digest()
