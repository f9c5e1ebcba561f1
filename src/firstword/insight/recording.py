"""Runs one request on the real engine, and keeps what passes through it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from firstword.arrays import Floats
from firstword.config import EngineOptions
from firstword.devices.reference import edited_logits
from firstword.errors import OptionError
from firstword.graph.caches import KVCache
from firstword.graph.graph import Call, Graph, GraphBuilder, rewritten
from firstword.graph.ops.attention import Attention, StoreKV
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Constant
from firstword.graph.ops.control import HostCall, HostFunction
from firstword.request import SamplingParams
from firstword.service.service import Service
from firstword.step import StepPlan

MAX_POSITIONS = 96  # vectors are kept for this many positions
MAX_DRAWS = 256
COPYING = "explain's own copying"


class Tap:
    """Keeps the first rows that pass one place in the graph."""

    def __init__(self) -> None:
        self.rows: list[Floats] = []
        self.steps: list[int] = []  # the number of rows in each

    def __call__(self, plan: StepPlan, inputs: Sequence[Floats], _: Floats) -> None:
        self.steps.append(len(inputs[0]))
        self.rows += list(inputs[0][: MAX_POSITIONS - len(self.rows)].copy())


@dataclass
class AttentionLayer:
    layer: int
    cache: KVCache
    scale: float
    soft_cap: float
    keys: Tap
    values: Tap
    queries: Tap = field(default_factory=Tap)
    outputs: Tap = field(default_factory=Tap)
    sinks: Tap = field(default_factory=Tap)  # it stays empty in a layer without sinks


@dataclass
class RecordedDraw:
    raw: Floats
    adjusted: Floats  # by bias, penalties and grammar
    blocks: list[int]


class Recorder:
    """Opens a model with taps in its graph, to run one request."""

    def __init__(self, model: str, options: Mapping[str, object]) -> None:
        settings = EngineOptions.resolve(options)
        if settings.is_parallel:
            raise OptionError("explain runs in one process. Leave out the parallel options.")
        if settings.backend != "native":
            raise OptionError("explain needs the native backend, in one process.")
        self.embeddings = Tap()
        self.layers: list[AttentionLayer] = []
        self.draws: list[RecordedDraw] = []
        self._blocks: list[int] = []
        # The taps must see each token once, so none may be drafted or read from the disk cache.
        plain = {**options, "draft": "off", "disk_cache": 0}
        self.service = Service(model, plain, rewrite=self._tapped)

    def run(self, prompt: object, params: SamplingParams) -> None:
        began = time.perf_counter()
        [self.request] = self.service.prepare([prompt], params)
        self.tokenizing_s = time.perf_counter() - began
        [self.result] = self.service.submit([self.request]).results()
        self.seconds_by_operation = self.service.stats().seconds_by_operation()
        self._count_first_sampling()

    def _count_first_sampling(self) -> None:
        """Counts the first token's sampling as prefill, though it comes after the logits' tap."""
        if len(self.draws) == 1:
            so_far = self.service.stats().seconds_by_operation()
            self.prefill_seconds_by_operation["sampling"] = so_far["sampling"]

    def _take_embeddings(self, plan: StepPlan, inputs: Sequence[Floats], output: Floats) -> None:
        self.embeddings(plan, inputs, output)
        self._count_first_sampling()
        # A table forgets the blocks that have left a sliding window, so only its new end is read.
        self._blocks += plan.tables[0][0][len(self._blocks) :]

    def _take_logits(self, plan: StepPlan, inputs: Sequence[Floats], _: Floats) -> None:
        if not self.draws:
            self.prefill_seconds_by_operation = self.service.stats().seconds_by_operation()
        if len(self.draws) < MAX_DRAWS:
            [raw], [draw] = inputs[0], plan.draws
            blocks = list(self._blocks)
            self.draws.append(RecordedDraw(raw.copy(), edited_logits(raw, draw.edits), blocks))

    def _tapped(self, graph: Graph) -> Graph:
        self.layers = []
        stored: dict[KVCache, tuple[Tap, Tap]] = {}

        def emit(builder: GraphBuilder, call: Call, inputs: list[Value]) -> Value:
            output = builder.apply(call.op, *inputs)
            taps: list[tuple[HostFunction, Value]] = []
            if call is graph.calls[0]:
                taps.append((self._take_embeddings, output))
            match call.op:
                case StoreKV(cache=cache):
                    stored[cache] = Tap(), Tap()
                    taps += zip(stored[cache], inputs, strict=True)
                case Attention(cache=cache, scale=scale, soft_cap=soft_cap, sinks=sinks):
                    layer = AttentionLayer(call.layer or 0, cache, scale, soft_cap, *stored[cache])
                    if sinks:
                        taps.append((layer.sinks, builder.apply(Constant(sinks))))
                    taps += [(layer.queries, inputs[0]), (layer.outputs, output)]
                    self.layers.append(layer)
            if call.output is graph.output:
                taps.append((self._take_logits, output))
            for tap, value in taps:
                builder.apply(HostCall(COPYING, tap), value)
            return output

        return rewritten(graph, emit)
