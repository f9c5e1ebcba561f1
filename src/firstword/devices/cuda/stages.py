"""Adapts a graph to the GPU's kernels, groups its calls into launches, and sizes their buffers."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from firstword.arrays import Floats
from firstword.devices.cuda.structs import CONSTANTS, capacity
from firstword.devices.stages import Stage, group_calls
from firstword.graph.graph import Call, Graph, GraphBuilder, rewritten
from firstword.graph.ops.attention import Attention, StoreKV
from firstword.graph.ops.base import Op, ReferenceStep, RowOp, Value
from firstword.graph.ops.control import Select
from firstword.graph.ops.products import Combine, JoinHeads, Product, Scatter, SplitHeads
from firstword.graph.ops.rows import (
    Activate,
    Add,
    Clamp,
    ClampedGLU,
    Norm,
    Quantize,
    Scale,
    SoftCap,
)
from firstword.graph.ops.split_rules import ByHead, SplitRule
from firstword.graph.rewrites.lowering import lowered
from firstword.graph.weights import Matrix, Vector

STEP_ROWS = 2048
# The head runs on slices of this many rows, since a row of logits can take a megabyte.
HEAD_ROWS = 128
GROUP, SLICE_BYTES = CONSTANTS["kGroup"], CONSTANTS["kSliceBytes"]
FACTOR_BYTES = CONSTANTS["kFactorBytes"]

_CHAINED = RowOp, Select, Combine, SplitHeads, JoinHeads, StoreKV
_BY_COLUMN = Add, Scale, SoftCap, Clamp, Activate, ClampedGLU, Quantize, Select, Combine
_CHAIN_CALLS, _SHARED_PRODUCTS = capacity("RowChain", "calls"), capacity("Products", "products")


@dataclass(frozen=True)
class MergeSpans(RowOp):
    """Finishes attention for the rows whose spans were shared among several blocks."""

    head_dim: int
    window: int
    sinks: Vector | None

    @property
    def split_rule(self) -> SplitRule:
        return ByHead(self.head_dim, self.head_dim)

    def reference(self, step: ReferenceStep, x: Floats) -> Floats:
        return x


@dataclass(frozen=True)
class Quantized(RowOp):
    """An operation and the `Quantize` of its output, whose floats nothing else reads."""

    op: Norm | Activate | MergeSpans

    def output(self, *inputs: Value) -> Value:
        return replace(self.op.output(*inputs), quantized=True)

    @property
    def label(self) -> str:
        return f"{self.op.label} + quantize"

    def reference(self, step: ReferenceStep, *inputs: Floats) -> Floats:
        return self.op.reference(step, *inputs)


def unfused(op: Op) -> Op:
    return op.op if isinstance(op, Quantized) else op


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return divide_up(a, b) * b


def lowered_for_gpu(graph: Graph, is_quantized: Callable[[Matrix], bool]) -> Graph:
    def emit(builder: GraphBuilder, call: Call, inputs: list[Value]) -> Value:
        if isinstance(call.op, Scatter):  # the experts' products fetch their rows themselves
            return inputs[0]
        output = builder.apply(call.op, *inputs)
        if isinstance(op := call.op, Attention):
            return builder.apply(MergeSpans(op.cache.head_dim, op.cache.window, op.sinks), output)
        return output

    return _with_quantized(rewritten(lowered(graph, is_quantized), emit))


def _with_quantized(graph: Graph) -> Graph:
    readers = Counter(value for call in graph.calls for value in call.inputs)
    wanted = {call.inputs[0] for _, call in graph.calls_of(Quantize)} - {graph.output}

    def emit(builder: GraphBuilder, call: Call, inputs: list[Value]) -> Value:
        op, output = call.op, call.output
        if isinstance(op, Quantize) and inputs[0].quantized:
            return inputs[0]
        if isinstance(op, Norm | Activate | MergeSpans) and output in wanted:
            unit = output.width if isinstance(op, Activate) else op.head_dim
            op = Quantized(op) if readers[output] == 1 and unit % GROUP == 0 else op
        return builder.apply(op, *inputs)

    return rewritten(graph, emit)


def is_chain(stage: Stage) -> bool:
    return isinstance(stage[0].op, _CHAINED)


def into_stages(graph: Graph, layout_of: Callable[[Matrix], str]) -> list[Stage]:
    """A stage is a chain of row operations, or products of one input, or one other call."""

    def joins(stage: Stage, call: Call) -> bool:
        last = stage[-1]
        if is_chain(stage) and isinstance(call.op, _CHAINED) and not isinstance(call.op, Select):
            return last.output.fanout == call.output.fanout and len(stage) < _CHAIN_CALLS
        if isinstance(call.op, Product) and type(call.op) is type(last.op):
            is_alike = layout_of(call.matrices[0]) == layout_of(last.matrices[0])
            return is_alike and call.inputs == last.inputs and len(stage) < _SHARED_PRODUCTS
        return False

    return group_calls(graph, joins)


def most_pieces(chain: Stage) -> int:
    """A chain's rows can be cut into any number of equal pieces that divides this."""
    return math.gcd(*map(_parts_for_blocks, chain))


def _parts_for_blocks(call: Call) -> int:
    """Counts the groups or heads of a row that row_ops.cuh can give to separate blocks."""
    op, width = unfused(call.op), call.output.width
    if isinstance(op, StoreKV):
        return op.cache.kv_heads
    if isinstance(op, _BY_COLUMN):
        return 1 if width % GROUP else width // GROUP
    if isinstance(rule := op.split_rule, ByHead) and rule.out_dim % 4 == 0:
        return width // rule.out_dim
    return 1


def row_bytes(value: Value) -> int:
    """The size of a value's padded row. kernels/arguments.cuh describes a quantized one."""
    if value.quantized:
        size = divide_up(value.width, SLICE_BYTES) * (SLICE_BYTES + FACTOR_BYTES)
        return round_up(size, SLICE_BYTES)
    return round_up(4 * value.width, SLICE_BYTES)


def buffer_bytes(value: Value, step_rows: int) -> int:
    return (HEAD_ROWS if value.in_head else step_rows * value.fanout) * row_bytes(value)
