"""Writes calls into a native program, giving each description the memory that it stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.devices.cpu import _native
from firstword.devices.cpu.memory import state_shape
from firstword.devices.cpu.stages import group_bytes, stage_fanout
from firstword.devices.stages import Stage
from firstword.graph.caches import (
    Convolution,
    KVCache,
    LayerCache,
    Recurrence,
    StateSpace,
    group_index,
)
from firstword.graph.graph import Call
from firstword.graph.ops.attention import Attention, StoreKV
from firstword.graph.ops.base import RowOp, Value
from firstword.graph.ops.control import Given, HostCall, Narrow, Pooling, Select
from firstword.graph.ops.delta_net import DeltaNet
from firstword.graph.ops.products import (
    Combine,
    ExpertLinear,
    JoinHeads,
    Linear,
    Scatter,
    SplitHeads,
)
from firstword.graph.ops.rows import Rotate
from firstword.graph.ops.state_space import Convolve, Scan
from firstword.graph.packed import PackedMatrix, Weights
from firstword.graph.weights import Matrix, Vector
from firstword.step import CacheGroup

_Array = TypeVar("_Array", bound=Floats | Bytes)


def native_matrix(packed: PackedMatrix) -> _native.Matrix:
    return _native.Matrix(packed.layout, packed.rows, packed.columns, packed.panels)


def _piece(rows: _Array, piece: int, pieces: int) -> _Array:
    width = rows.shape[1] // pieces
    return cast(_Array, rows[:, piece * width : (piece + 1) * width])


@dataclass(frozen=True)
class Binder:
    weights: Weights
    groups: Sequence[CacheGroup]
    buffer: Callable[[Value], Bytes]  # gives [row, byte]
    blocks: Callable[[LayerCache], Bytes]  # gives [block, byte]

    def floats(self, value: Value) -> Floats:
        return self.buffer(value).view(np.float32)[:, : value.width]

    def write_stage(self, program: _native.Program, stage: Stage, pieces: int) -> None:
        program.start_stage(stage_fanout(stage[0]))
        for piece in range(pieces):
            if piece:
                program.start_piece()
            for call in stage:
                self.write(program, call, piece, pieces)

    def write(self, program: _native.Program, call: Call, piece: int = 0, pieces: int = 1) -> None:
        """Adds the call to the program's open stage. A row operation may be added in pieces."""
        inputs, out = call.inputs, call.output
        floats, vectors = self.floats, self.weights.vectors
        match op := call.op:
            case RowOp():
                # Every piece reads all of a row's angles, and its one gate.
                cut = inputs[:1] if isinstance(op, Rotate) else [x for x in inputs if x.width > 1]
                program.row_op(
                    type(op).__name__,
                    [_piece(floats(x), piece, pieces) if x in cut else floats(x) for x in inputs],
                    lambda name: self._argument(getattr(op, name)),
                    _piece(self._operand(out), piece, pieces),
                )
            case Linear():
                bias = vectors[op.bias] if op.bias else None
                program.matmul(self._operand(inputs[0]), self._matrix(op.weight), bias, floats(out))
            case ExpertLinear():
                matrices = [self._matrix(matrix) for matrix in op.experts]
                x, biases = self._operand(inputs[0]), [vectors[bias] for bias in op.biases]
                program.experts(x, matrices, biases, floats(inputs[1]), floats(out))
            case Scatter():
                rows, routes = self.buffer(inputs[0]), floats(inputs[1])
                program.scatter(rows, routes, op.num_experts, self.buffer(out))
            case SplitHeads():
                wide, routes = map(floats, inputs)
                program.move_heads(wide, floats(out), routes, joins=False, experts=op.num_experts)
            case JoinHeads():
                program.move_heads(floats(out), floats(inputs[0]), floats(inputs[1]), joins=True)
            case Combine():
                program.combine(floats(inputs[0]), floats(inputs[1]), op.num_experts, floats(out))
            case StoreKV():
                program.store_kv(floats(inputs[0]), floats(inputs[1]), self._pages(op.cache))
            case Attention():
                program.attend(
                    queries=floats(inputs[0]),
                    cache=self._pages(op.cache),
                    scale=op.scale,
                    soft_cap=op.soft_cap,
                    sinks=vectors[op.sinks] if op.sinks else None,
                    distance_biases=vectors[op.distance_biases] if op.distance_biases else None,
                    out=floats(out),
                )
            case Convolve(convolution=convolution):
                program.convolve(
                    x=floats(inputs[0]),
                    filter=np.ascontiguousarray(vectors[convolution.filter].T),
                    bias=vectors[convolution.bias] if convolution.bias else None,
                    silu=convolution.silu,
                    states=self._states(convolution),
                    cache_group=group_index(self.groups, convolution),
                    out=floats(out),
                )
            case Scan(space=space):
                program.scan(
                    xbc=floats(inputs[0]),
                    steps=floats(inputs[1]),
                    rates=vectors[space.rates],
                    biases=vectors[space.biases],
                    skips=vectors[space.skips],
                    groups=space.groups,
                    states=self._states(space),
                    cache_group=group_index(self.groups, space),
                    out=floats(out),
                )
            case DeltaNet(recurrence=layer):
                program.delta_net(
                    qkv=floats(inputs[0]),
                    forgetting=floats(inputs[1]),
                    writing=floats(inputs[2]),
                    filter=np.ascontiguousarray(vectors[layer.filter].T),
                    rates=vectors[layer.rates],
                    biases=vectors[layer.biases],
                    key_heads=layer.key_heads,
                    tiled=layer.tiled,
                    states=self._states(layer),
                    cache_group=group_index(self.groups, layer),
                    out=floats(out),
                )
            case Pooling():
                program.pooling(floats(inputs[0]), op.mode, floats(out))
            case Select():
                program.select(floats(inputs[0]), floats(out))
            case HostCall():
                program.pause()
            case Narrow():
                program.mark_narrowing()
            case Given():
                pass  # the runner fills its buffer
            case _:
                raise NotImplementedError(f"The CPU has no stage for {type(op).__name__}.")

    def _argument(self, attribute: object) -> object:
        """Turns an attribute of a row operation into what its kernel reads."""
        match attribute:
            case Matrix():
                return self._matrix(attribute)
            case Vector():
                return self.weights.vectors[attribute]
            case np.ndarray() if attribute.dtype.kind in "iu":
                return attribute
            case tuple() | np.ndarray():
                return np.ascontiguousarray(attribute, np.float32)
        return attribute

    def _operand(self, value: Value) -> Floats | Bytes:
        if value.quantized:
            return self.buffer(value)[:, : group_bytes(value.width)]
        return self.floats(value)

    def _matrix(self, matrix: Matrix) -> _native.Matrix:
        return native_matrix(self.weights.matrices[matrix])

    def _states(self, layer: Recurrence | Convolution | StateSpace) -> Floats:
        return self.blocks(layer).view(np.float32).reshape(-1, *state_shape(layer))

    def _pages(self, cache: KVCache) -> _native.Pages:
        blocks = self.blocks(cache)
        return _native.Pages(
            blocks.reshape(len(blocks), cache.kv_heads, -1),
            head_dim=cache.head_dim,
            keys=cache.key_format,
            values=cache.value_format,
            window=cache.window,
            bidirectional=cache.bidirectional,
            sees_images=cache.image_rows > 0,
            cache_group=group_index(self.groups, cache),
        )
