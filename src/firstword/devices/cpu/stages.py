"""Groups a lowered graph's calls into the stages that threads share, and sizes their buffers."""

import math

from firstword.devices.cpu import _native
from firstword.devices.stages import Stage, group_calls
from firstword.graph.graph import Call, Graph
from firstword.graph.ops.base import RowOp, Value
from firstword.graph.ops.control import Select
from firstword.graph.ops.products import Combine, JoinHeads, Product
from firstword.graph.ops.rows import Activate, Add, ClampedGLU, Norm, Quantize, Rotate, Scale

# This is enough rows to amortize reading the weights, and few enough to keep activations in cache.
STEP_ROWS = 256
# The head runs on slices of this many rows, since a row of logits can take a megabyte.
HEAD_ROWS = 48
_LINE_BYTES = 64
_MOST_PIECES = 8
_LEAST_PIECE = 512  # columns; fewer take no longer than handing them to another thread


def stage_fanout(call: Call) -> int:
    """How many rows each token has in the stage that runs this call."""
    return call.output.fanout if isinstance(call.op, RowOp) else 1


def into_stages(graph: Graph) -> list[Stage]:
    return group_calls(graph, _joins)


def _joins(stage: Stage, call: Call) -> bool:
    """Row operations form a chain. Products share a stage unless one needs another's output."""
    last = stage[-1]
    if isinstance(call.op, RowOp):
        is_chain = isinstance(last.op, RowOp | Select | Combine | JoinHeads)
        return is_chain and stage_fanout(last) == stage_fanout(call)
    if isinstance(call.op, Product) and type(call.op) is type(last.op):
        # Experts must also have the same routes and shape, since the stage sorts its rows once.
        is_alike = (call.inputs[1:], call.output.width) == (last.inputs[1:], last.output.width)
        is_independent = all(earlier.output not in call.inputs for earlier in stage)
        return is_independent and (is_alike or not call.output.by_expert)
    return False


def count_pieces(stage: Stage, threads: int) -> int:
    """Cuts a chain's columns into equal pieces, so that threads can share a step of one row."""
    most = min(_MOST_PIECES, threads, max(call.output.width for call in stage) // _LEAST_PIECE)
    parts = math.gcd(*map(_parts_for_threads, stage))
    return next((count for count in range(most, 1, -1) if parts % count == 0), 1)


def _parts_for_threads(call: Call) -> int:
    """Counts the groups or heads of a row that the CPU's kernel can compute separately."""
    op, width = call.op, call.output.width
    if isinstance(op, Add | Scale | Activate | ClampedGLU | Quantize):
        return 1 if width % _native.GROUP else width // _native.GROUP
    return width // op.head_dim if isinstance(op, Norm | Rotate) else 1


def group_bytes(width: int) -> int:
    return -(-width // _native.GROUP) * _native.GROUP_BYTES


def row_bytes(value: Value) -> int:
    if value.quantized:
        # Rows that are a multiple of 1 KiB apart would compete for a few sets of the L1 cache.
        size = group_bytes(value.width)
        return size if size % 1024 else size + 4 * _native.GROUP_BYTES
    # An odd number of cache lines makes the rows of a tile fall into different cache sets.
    return (-(-4 * value.width // _LINE_BYTES) | 1) * _LINE_BYTES


def buffer_shape(value: Value, step_rows: int) -> tuple[int, int]:
    """The rows of a value's buffer, and the bytes of each."""
    return HEAD_ROWS if value.in_head else step_rows * value.fanout, row_bytes(value)


def buffer_bytes(value: Value, step_rows: int) -> int:
    return -(-math.prod(buffer_shape(value, step_rows)) // _LINE_BYTES) * _LINE_BYTES
