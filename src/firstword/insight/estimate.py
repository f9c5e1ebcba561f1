"""Estimates a model's speed on this machine, without its weights.

How close a kernel comes to the hardware's limit depends on the CPU, the formats and the shapes. So
we time one step of a small stand-in with random weights, and scale each kind of operation by how
much more of it the model has.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from firstword import hardware
from firstword.arrays import Bytes
from firstword.checkpoint.settings import Settings
from firstword.config import EngineOptions, KVMemory
from firstword.devices.device import Runner
from firstword.graph.caches import KVCache
from firstword.graph.graph import Call, GraphBuilder, rewritten
from firstword.graph.layouts import FLOAT_LAYOUTS
from firstword.graph.ops.attention import Attention
from firstword.graph.ops.base import Op, Value
from firstword.graph.ops.control import HostCall, Select
from firstword.graph.ops.delta_net import DeltaNet
from firstword.graph.ops.products import ExpertLinear, Linear
from firstword.graph.ops.state_space import Scan
from firstword.graph.packed import Weights, lay_out, packed_bytes
from firstword.graph.rewrites.kv_compression import HeadStatistics, with_kv_format
from firstword.graph.tracer import trace
from firstword.insight.limits import Limits, fill_randomly
from firstword.insight.shapes import Shape
from firstword.insight.speed import Work
from firstword.models import llama
from firstword.worker.building import build_runner
from firstword.worker.fingerprint import Fingerprint
from firstword.worker.work import StepWork

_MOST_BYTES = 768 << 20  # a step reads at most this much, which is enough to outgrow the caches
_MOST_WIDTH, _MOST_DEPTH = 2048, 4096
_STEP_S, _TIMING_S = 0.15, 1.0
# The stand-in has no experts and no recurrence, so other operations speak for them.
_TIMED_AS: dict[type[Op], type[Op]] = {
    Linear: Linear,
    ExpertLinear: Linear,
    Attention: Attention,
    DeltaNet: Attention,
    Scan: Attention,
}
_THE_REST = Op  # stands for norms, activations, and the gaps between stages


class SpeedEstimator:
    def __init__(self, shape: Shape, limits: Limits, options: EngineOptions) -> None:
        """`limits` are those that were measured on this machine."""
        self._shape, self._limits, self._options = shape, limits, options
        self._step_rows = shape.device.limits.step_rows

    def seconds(self, work: Work, step_rows: int, limits: Limits | None = None) -> float:
        """Estimates the work's time, here or on a machine that comes as close to other `limits`."""
        size, chunk = work.size(step_rows), len(work.chunks(step_rows)[0])
        depth = work.depth + (work.tokens - chunk) // 2
        step = Work(work.decode, chunk, min(work.sequences, self._step_rows), depth)
        slowness = self._slowness(step)
        whole = self._shape.work
        numbers = size.rows * whole.row_numbers + size.logit_rows * whole.narrow_row_numbers
        seconds = slowness[_THE_REST] * numbers
        for kind, timed_as in _TIMED_AS.items():
            part, own = _work_of(self._shape, kind), slowness
            if part.expert_bytes and (rows := step.tokens * step.sequences) > 1:
                rows_an_expert = (
                    rows * part.expert_share * part.expert_bytes / part.matrix_bytes(rows)
                )
                own = self._slowness(Work(False, round(rows_an_expert)))
            seconds += own[timed_as] * (limits or self._limits).least_seconds(part, size)[0]
        return seconds

    def _slowness(self, step: Work) -> dict[type[Op], float]:
        """Gives each kind's time over its limit. For the rest, it gives the seconds for a float."""
        layer = _stand_in(self._shape, 1).work
        room = min(_MOST_BYTES, hardware.available_bytes() // 4)
        deepest = min(_MOST_DEPTH, room // 4 // (step.sequences * layer.kv_bytes))
        step = replace(step, depth=min(step.depth, deepest))
        size = step.size(self._step_rows)
        fitting = room // (layer.dense_bytes + step.kv_tokens * layer.kv_bytes)
        quick = int(_STEP_S / self._limits.least_seconds(layer, size)[0])
        model = _stand_in(self._shape, max(1, min(fitting, quick)))
        spent = _time(self._runner(model, step), model, step)
        least = {
            kind: self._limits.least_seconds(_work_of(model, kind), size)[0]
            for kind in spent.keys() - {_THE_REST}
        }
        least[_THE_REST] = size.rows * model.work.row_numbers
        return {kind: spent[kind] / least[kind] for kind in spent}

    def _runner(self, model: Shape, step: Work) -> Runner:
        pool = KVMemory(step.kv_tokens, in_tokens=True)
        options = replace(self._options, kv_cache=model.kv_cache, kv_memory=pool, max_context=None)
        runner = build_runner(_RandomWeights(model, step.kv_tokens), options).runner
        block = runner.read_blocks(0, [0])
        for number in range(runner.groups[0].num_blocks):
            _fill_with_floats(block.ravel(), exponent_bits=0x2C00, seed=number)
            runner.write_blocks(0, [number], block)
        return runner


class _RandomWeights:
    """The `WeightSource` of a stand-in."""

    name = "The stand-in model"
    fingerprint = Fingerprint(first_rows="", contents="", formats="")

    def __init__(self, shape: Shape, max_context: int) -> None:
        self.graph = rewritten(trace(shape.model.forward), _on_every_row)
        self.max_context = max_context
        self.weight_format, self._head = shape.weight_format, shape.model.head
        self.layouts = self.smallest_layouts = shape.layouts

    def load(self) -> Weights:
        packed = hardware.reserve(packed_bytes(self.layouts))
        _fill_with_floats(packed, 0x3C00 if self.layouts[self._head] in FLOAT_LAYOUTS else 0x1000)
        vectors = {vector: np.ones(vector.size, np.float32) for vector in self.graph.vectors}
        return Weights(lay_out(self.layouts, packed), vectors)

    def head_statistics(self, weights: Weights) -> Mapping[KVCache, HeadStatistics]:
        return {}


def _fill_with_floats(data: Bytes, exponent_bits: int, seed: int = 0) -> None:
    """Makes any two bytes a random float of a harmless size, whether read as weight or as scale."""
    fill_randomly(data, seed)
    halves = data.view(np.uint16)
    halves &= 0x83FF
    halves |= exponent_bits


def _work_of(shape: Shape, kind: type[Op]) -> StepWork:
    return StepWork.of(shape.graph, shape.layouts, shape.device, only=kind)


def _on_every_row(builder: GraphBuilder, call: Call, inputs: list[Value]) -> Value:
    """Keeps a step from narrowing, which would leave out most of a stand-in with one layer."""
    if isinstance(call.op, Select):
        builder.apply(HostCall("every row", lambda *_: None))
    return builder.apply(call.op, *inputs)


def _stand_in(shape: Shape, layers: int) -> Shape:
    """Makes a Llama with the model's proportions and formats, and at most this many layers."""
    graph, embedding = shape.graph, shape.model.embedding
    heads = [
        (op.cache.head_dim, op.cache.kv_heads, call.output.width // op.cache.head_dim)
        for op, call in graph.calls_of(Attention)
    ]
    head_dim, kv_heads, query_heads = statistics.mode(heads or [(64, 1, 1)])
    sharing = query_heads // kv_heads
    kv_heads = max(1, min(kv_heads, 2 * _MOST_WIDTH // (head_dim * sharing)))
    in_layers = [call for call in graph.calls if call.matrices and not call.output.in_head]
    inner = max(call.output.width * call.output.fanout for call in in_layers)
    layers = min(layers, graph.num_layers)
    values = {
        "hidden_size": min(embedding.columns, _MOST_WIDTH),
        "intermediate_size": min(inner, 4 * _MOST_WIDTH),
        "num_hidden_layers": layers,
        "num_attention_heads": kv_heads * sharing,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim + head_dim % 2,
        "vocab_size": -(-min(embedding.rows, 1 << 18) * layers // graph.num_layers),
        "tie_word_embeddings": True,
    }
    usual = statistics.mode(shape.layouts[call.matrices[0]] for call in in_layers)
    model = llama.build(Settings(values, "The stand-in"))
    graph = with_kv_format(rewritten(trace(model.forward), _on_every_row), shape.kv_cache, {})
    layouts = dict.fromkeys(graph.matrices, usual) | {model.head: shape.layouts[shape.model.head]}
    return replace(shape, model=model, graph=graph, layouts=layouts)


def _time(runner: Runner, model: Shape, step: Work) -> dict[type[Op], float]:
    """Gives the median seconds that each kind of operation takes in the step."""
    [plan] = step.plans(runner, model.model.vocab_size)
    runs: list[dict[type[Op], float]] = []
    deadline = time.perf_counter() + _TIMING_S
    while len(runs) < 3 or time.perf_counter() < deadline:
        before, began = runner.profile(), time.perf_counter()
        for _ in runner.outputs(plan):
            pass
        spent: dict[type[Op], float] = defaultdict(float)
        spent[_THE_REST] = time.perf_counter() - began
        for earlier, stage in zip(before, runner.profile(), strict=True):
            if stage.op and type(stage.op) in _TIMED_AS:
                spent[type(stage.op)] += stage.seconds - earlier.seconds
                spent[_THE_REST] -= stage.seconds - earlier.seconds
        runs.append(spent)
    return {kind: statistics.median(run[kind] for run in runs) for kind in runs[0]}
