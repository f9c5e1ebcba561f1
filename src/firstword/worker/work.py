"""What a model's steps must read and compute at the least, from which hardware limits follow."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from firstword.devices.device import Device
from firstword.graph.graph import Graph
from firstword.graph.layouts import FLOAT_LAYOUTS
from firstword.graph.ops.attention import Attention
from firstword.graph.ops.base import Op, RowOp
from firstword.graph.ops.delta_net import DeltaNet
from firstword.graph.ops.products import ExpertLinear
from firstword.graph.ops.state_space import Convolve, Scan
from firstword.graph.packed import packed_bytes
from firstword.graph.rewrites.narrowing import first_narrow_call
from firstword.graph.weights import Matrix
from firstword.step import BLOCK_TOKENS


@dataclass(frozen=True)
class StepWork:
    """The counts of a model's work. A product is one multiply-add."""

    dense_bytes: int = 0  # of matrices that every step reads
    expert_bytes: int = 0  # of all experts
    expert_share: float = 0  # the share of the experts that one token chooses
    int8_products: int = 0  # for each row
    float_products: int = 0
    head_int8_products: int = 0  # for each row of logits
    head_float_products: int = 0
    attention_products: int = 0  # for each row and position, in layers that keep them all
    kv_bytes: int = 0  # for each position
    window: int = 0
    window_products: int = 0  # the same two in sliding-window layers
    window_kv_bytes: int = 0
    head_attention_products: int = 0  # the products of both kinds that only logit rows need
    head_window_products: int = 0
    state_bytes: int = 0  # for each sequence
    row_numbers: int = 0  # the floats that row operations write for each row
    narrow_row_numbers: int = 0  # those that they write, before the head, for logit rows alone

    @classmethod
    def of(
        cls, graph: Graph, layouts: Mapping[Matrix, str], device: Device, only: type[Op] = Op
    ) -> "StepWork":
        """Counts the work of a graph's calls, or `only` of those with one kind of operation."""
        sums: Counter[str] = Counter()
        expert_share = 0.0
        cut = first_narrow_call(graph) if device.narrows_steps else None
        for index, call in enumerate(graph.calls):
            if not isinstance(call.op, only):
                continue
            for_logits_only = call.output.in_head or (cut is not None and index >= cut)
            out, size = call.output, packed_bytes({m: layouts[m] for m in call.matrices})
            is_sparse = len(call.matrices) > out.fanout
            sums["expert_bytes" if is_sparse else "dense_bytes"] += size
            for matrix in call.matrices[: out.fanout]:
                kind = "float_products" if layouts[matrix] in FLOAT_LAYOUTS else "int8_products"
                sums[f"head_{kind}" if for_logits_only else kind] += matrix.rows * matrix.columns
            match call.op:
                case RowOp() if not out.in_head:
                    kind = "narrow_row_numbers" if for_logits_only else "row_numbers"
                    sums[kind] += out.width * out.fanout
                case ExpertLinear() if is_sparse:
                    expert_share = out.fanout / len(call.matrices)
                case Attention(cache=cache):
                    kind = "window_products" if cache.window else "attention_products"
                    sums[f"head_{kind}" if for_logits_only else kind] += 2 * out.width
                case DeltaNet(recurrence=layer):  # the state is decayed, read, written and read
                    sums["float_products"] += (
                        4 * layer.value_heads * layer.key_dim * layer.value_dim
                    )
                case Scan(space=space):  # the state is decayed, written and read
                    sums["float_products"] += 3 * space.block_floats
                case Convolve():
                    sums["row_numbers"] += out.width
        block_bytes: Counter[str] = Counter()
        caches = Graph([call for _, call in graph.calls_of(only)], None).caches
        for each in caches:
            block_bytes[each.kind] += device.cache_bytes(each)
        return cls(
            **sums,
            expert_share=expert_share,
            kv_bytes=block_bytes["full"] // BLOCK_TOKENS,
            window=max((each.window for each in caches), default=0),
            window_kv_bytes=block_bytes["window"] // BLOCK_TOKENS,
            state_bytes=block_bytes["state"],
        )

    def matrix_bytes(self, rows: float = 1) -> float:
        """The bytes of weights that a step reads, if its tokens choose experts independently."""
        return float(self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** rows))
