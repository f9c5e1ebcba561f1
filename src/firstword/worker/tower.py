"""Loads a model's vision tower, and runs it in pieces that fit between the text model's steps."""

import logging
import threading
import time
import weakref
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

import numpy as np

from firstword.arrays import Floats
from firstword.checkpoint.checkpoint import TowerFiles
from firstword.checkpoint.settings import Settings
from firstword.config import EngineOptions
from firstword.devices.device import Device, Pace, Runner
from firstword.errors import ModelError, OptionError
from firstword.graph.graph import Graph
from firstword.graph.packed import packed_bytes
from firstword.graph.rewrites.encoding import with_one_layer_of_kv
from firstword.graph.tracer import trace
from firstword.hardware import format_bytes
from firstword.images.layout import ImageSpan
from firstword.models.vision import build_tower
from firstword.models.vision.tower import FEATURES, Configs
from firstword.step import GivenRows, StepPlan
from firstword.worker.encoding import scratch_groups
from firstword.worker.patches import PatchPlanner
from firstword.worker.resources import Claim, resources
from firstword.worker.weights import WeightLoader

log = logging.getLogger("firstword")


class TowerRunner:
    """A loaded tower. The engines of all replicas share it, one view at a time."""

    def __init__(self, files: TowerFiles, text: Settings, options: EngineOptions) -> None:
        began, name = time.perf_counter(), f"The vision tower of {files.name}"
        model = Settings(files.config(), name)
        processor = Settings(files.image_processor(), f"The image processor of {files.name}")
        self.tower = tower = build_tower(
            Configs(model, model.section("vision_config"), processor, text)
        )
        # A tower has no text to be calibrated on, and its errors reach every token of an image.
        options = replace(options, weights=options.weights.replace("q4", "q8"), kv_cache="f16")
        source = WeightLoader(files, tower, replace(options, calibration=None), lambda _: [])
        source.listed_under = files.model_file()

        encoder = with_one_layer_of_kv(trace(tower.encode))
        self._feature_width = _width(encoder)
        projector = trace(partial(tower.project, feature_width=self._feature_width))
        self._vector_width = _width(projector)
        if self._vector_width != text.size("image_vectors") * text.size("hidden_size"):
            raise ModelError(f"{name} was made for another text model.")
        tokens = tower.cutter.most_view_tokens(options.image_tokens)
        graphs = {encoder: tokens * tower.merge**2, projector: tokens}

        weight_bytes = packed_bytes(source.layouts)
        device, claim = _claim(name, weight_bytes, graphs, options)
        try:
            weights = source.load()
            self._encoder, self._projector = (
                device.with_step_rows(rows).compile(g, weights, scratch_groups(device, g, rows))
                for g, rows in graphs.items()
            )
        except BaseException:
            resources().release(claim)
            raise
        weakref.finalize(self, resources().release, claim)
        self.kept_on_disk = source.store.all_kept
        self.identity = f"{source.fingerprint} {tower.colours}".encode()
        grid = tower.position_grid
        self._planner = PatchPlanner(tower, weights.vectors[grid] if grid else None)
        # Decoding and scaling a photo takes longer than a step may.
        self._planning = ThreadPoolExecutor(1, "firstword-images")
        self._turn = threading.Lock()
        log.info(
            "%s: %s weights (%s), ready in %.1f s",
            *(name, source.weight_format, format_bytes(weight_bytes), time.perf_counter() - began),
        )

    def encode(self, span: ImageSpan, pace: Pace) -> Generator[None, None, Floats]:
        """Yields whenever a piece has had its time, and at last returns the span's vectors."""
        groups = list(self._encoder.groups)
        planned = self._planning.submit(self._planner.plan, span.picture, span.view, groups)
        try:
            while wait([planned], max(0, pace.seconds_left)).not_done:
                yield
        finally:
            planned.cancel()  # its request may have been aborted
        while not self._turn.acquire(timeout=max(0, pace.seconds_left)):
            yield
        try:
            plan, tokens = planned.result(), span.end - span.start
            features = yield from _run(self._encoder, plan, self._feature_width, pace)
            plan = StepPlan.side_by_side([], [[0] * tokens], 0, range(tokens))
            plan = replace(plan, given=[GivenRows(FEATURES, 0, features.reshape(tokens, -1))])
            return (yield from _run(self._projector, plan, self._vector_width, pace))
        finally:
            self._turn.release()


def _run(runner: Runner, plan: StepPlan, width: int, pace: Pace) -> Generator[None, None, Floats]:
    out = np.empty((len(plan.logit_rows), width), np.float32)
    yield from runner.outputs_in_pieces(plan, out, pace)
    return out


def _width(graph: Graph) -> int:
    assert graph.output
    return graph.output.width


def _claim(
    name: str, weight_bytes: int, graphs: dict[Graph, int], options: EngineOptions
) -> tuple[Device, Claim]:
    """Claims the tower's memory, on the CPU if the GPU is full. `graphs` has their steps' rows."""
    owner = resources()
    device, size = owner.device(options), weight_bytes
    for graph, rows in graphs.items():
        device.limits.check(graph, name)
        if rows > device.limits.text_rows:
            raise OptionError(f"{name} cannot take so many patches at once. Lower --image-tokens.")
        size += device.with_step_rows(rows).scratch_bytes(graph)
        size += sum(group.nbytes for group in scratch_groups(device, graph, rows))
    if size > (available := owner.unclaimed_bytes(device)):
        if not device.has_own_memory:
            raise ModelError(
                f"{name} needs {format_bytes(size)} of memory, but only "
                f"{format_bytes(max(0, available))} is free. Lower --image-tokens or --kv-memory."
            )
        log.warning("%s runs on the CPU, since the GPU is full. Lower --kv-memory.", name)
        return _claim(name, weight_bytes, graphs, replace(options, device="cpu"))
    claim = Claim(owner, device, size, groups=[], assured=[], at_once=True)
    owner.hold(claim, device)
    return device, claim
