"""A checkpoint's weights in the format asked for: from the disk cache, or packed and calibrated."""

import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from firstword.arrays import Bytes
from firstword.checkpoint.checkpoint import WeightFiles
from firstword.checkpoint.matching import match_tensors
from firstword.checkpoint.quantized import expected_types
from firstword.checkpoint.store import Label, Store
from firstword.checkpoint.tensors import (
    DIGEST_BYTES,
    StoredTensor,
    digest_all_rows,
    digest_first_rows,
    in_files,
)
from firstword.config import EngineOptions
from firstword.devices.cpu.calibration import MAX_TOKENS, Calibration
from firstword.errors import OptionError
from firstword.files import read_text
from firstword.graph.caches import KVCache
from firstword.graph.packed import Weights, lay_out, packed_bytes
from firstword.graph.rewrites.kv_compression import HeadStatistics
from firstword.graph.tracer import trace
from firstword.graph.weights import Matrix, Weight
from firstword.hardware import format_bytes
from firstword.models.decoder import Decoder
from firstword.models.encoder import Encoder
from firstword.models.vision.tower import Tower
from firstword.progress import progress
from firstword.worker import packing
from firstword.worker.fingerprint import (
    Fingerprint,
    describe_formats,
    describe_layouts,
    digest_contents,
)
from firstword.worker.resources import resources
from firstword.worker.tied_head import has_own_head

log = logging.getLogger("firstword")

_CALIBRATION_TEXT = Path(__file__).with_name("calibration.txt")
_LEAST_CALIBRATION_TOKENS = 64
# Keys are calibrated on long windows: RoPE rotates their mean, and only the part of it that stays
# the same at long range is of use.
_WEIGHT_WINDOW, _KEY_WINDOW = 512, 4096

Encode = Callable[[str], list[int]]


class WeightLoader:
    """The `WeightSource` of a checkpoint."""

    def __init__(
        self,
        checkpoint: WeightFiles,
        model: Decoder | Encoder | Tower,
        options: EngineOptions,
        encode: Encode,
        **further_settings: object,
    ) -> None:
        """`encode` tokenizes calibration text. The fingerprint covers any `further_settings`."""
        self._checkpoint, self._model, self._options = checkpoint, model, options
        self.name, self._encode = checkpoint.name, encode
        self._settings = checkpoint.stored_settings() | further_settings
        self.listed_under: Path | None = None  # `firstword list` counts them with this file
        self.store = Store(options.cache_folder)
        self.graph, self.max_context = trace(model.forward), model.max_context
        self._format = options.weights
        if options.weights == "auto" and not checkpoint.is_gguf:
            self._format = "q8"
        if options.calibration:
            self.calibration_text  # noqa: B018 (a wrong path is refused before any download)

    @property
    def smallest_layouts(self) -> dict[Matrix, str]:
        if listed := self._checkpoint.listed_tensors():
            tensors = match_tensors(self.graph.weights, listed, self._model.naming, self.name)
            return packing.choose_layouts(self.graph, lambda m: tensors[m].type, self._format)
        expected_type = expected_types(self._checkpoint.config(), self.name, "bf16")
        return packing.choose_layouts(self.graph, expected_type, self._format)

    @cached_property
    def _tensors(self) -> dict[Weight, StoredTensor]:
        model = self._model
        stored = self._checkpoint.tensors(encodes=isinstance(model, Encoder))
        tensors = match_tensors(self.graph.weights, stored, model.naming, self.name)
        if isinstance(model, Decoder) and has_own_head(
            model, tensors[model.embedding], stored, self.store, self.name
        ):
            log.info("%s has an output layer of its own, though its config ties it.", self.name)
            self._model = replace(model, tied=False)
            self.graph = trace(self._model.forward)
            return match_tensors(self.graph.weights, stored, self._model.naming, self.name)
        return tensors

    @cached_property
    def layouts(self) -> dict[Matrix, str]:
        tensors = self._tensors  # Reading them may replace the graph.
        return packing.choose_layouts(self.graph, lambda m: tensors[m].type, self._format)

    @cached_property
    def _first_rows(self) -> str:
        return digest_first_rows(self._tensors.values())

    @property
    def weight_format(self) -> str:
        return self._checkpoint.stored_as if self._format == "auto" else self._format

    @property
    def fingerprint(self) -> Fingerprint:
        """The fingerprint is known only after `load`, which hashes the weights."""
        own_text = self.calibration_text if self._options.calibration else None
        return Fingerprint(
            first_rows=self._first_rows,
            contents=digest_contents(self._all_rows, self._settings, self.graph),
            formats=describe_formats(self.weight_format, self._options.kv_cache, own_text),
            layouts=describe_layouts(self.layouts.values()),
        )

    @cached_property
    def _calibrated(self) -> set[Matrix]:
        layouts, tensors = self.layouts, self._tensors
        return {m for m in layouts if packing.needs_importance(layouts[m], tensors[m].type)}

    @cached_property
    def calibration_text(self) -> str:
        return read_text(self._options.calibration or _CALIBRATION_TEXT, OptionError)

    def load(self) -> Weights:
        vectors = packing.read_vectors(self._tensors)
        for kind, (stored, packed) in packing.widened_types(self._tensors, self.layouts).items():
            log.warning(
                "%s: its %s tensors are widened from %s to %s, which costs %s of memory.",
                *(self.name, kind, *map(format_bytes, (stored, packed, packed - stored))),
            )

        size = packed_bytes(self.layouts)

        # The digest of the source is kept behind the weights, so later starts need not read it.
        def fill(memory: Bytes) -> None:
            self._pack(Weights(lay_out(self.layouts, memory[:size]), vectors))
            memory[size:] = np.frombuffer(digest_all_rows(self._tensors.values()), np.uint8)

        kind = f"{self.weight_format} weights"
        calibrates = bool(self._calibrated)
        memory = self._fetch(kind, calibrates=calibrates, size=size + DIGEST_BYTES, fill=fill)
        self._all_rows = memory[size:].tobytes()
        return Weights(lay_out(self.layouts, memory[:size]), vectors)

    def head_statistics(self, weights: Weights) -> dict[KVCache, HeadStatistics]:
        shapes = {
            c: (2, c.kv_heads, c.head_dim) for c in self.graph.caches if isinstance(c, KVCache)
        }

        def fill(memory: Bytes) -> None:
            calibration = self._calibration(weights, _KEY_WINDOW)
            with progress("Calibrating the KV cache", len(calibration.calls)) as advance:
                found = calibration.head_statistics(advance)
            memory.view(np.float32)[:] = np.concatenate(
                [np.ravel(astuple(found[c])) for c in shapes]
            )

        size = 4 * sum(map(math.prod, shapes.values()))
        kind = f"KV statistics for {self.weight_format}"
        rest = self._fetch(kind, calibrates=True, size=size, fill=fill).view(np.float32)
        statistics = {}
        for cache, shape in shapes.items():
            own, rest = np.split(rest, [math.prod(shape)])
            statistics[cache] = HeadStatistics(*own.reshape(shape))
        return statistics

    def _fetch(
        self, kind: str, *, calibrates: bool, size: int, fill: Callable[[Bytes], None]
    ) -> Bytes:
        """Gives an entry of the store, which `fill` makes if it is missing or out of date."""
        files = {each.path for each in in_files(self._tensors.values())}
        paths = sorted(set(map(os.path.realpath, files)))
        own_text = self.calibration_text if calibrates and self._options.calibration else None
        stamp = (
            [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)],
            self._first_rows,
            self._model,
            list(self.layouts.items()),  # their order is that of the packed bytes
            calibrates and (self.calibration_text, self._encode("")),  # with or without BOS
        )
        if not isinstance(self._model, Decoder):  # the same files may be packed for generating too
            kind = f"{type(self._model).__name__.lower()}'s {kind}"
        source = self.listed_under or min(files)
        label = Label(self.name, kind + (", own calibration" if own_text else ""), source)
        return self.store.fetch(label, (paths, kind, own_text), stamp, size, fill)

    def _pack(self, weights: Weights) -> None:
        plain = [matrix for matrix in self.layouts if matrix not in self._calibrated]
        cpu = resources().cpu(self._options)
        with ThreadPoolExecutor(cpu.pool.threads) as pool:
            packer = packing.Packer(self._tensors, weights.matrices, cpu, pool)
            with progress("Packing weights", len(plain)) as advance:
                for matrix in plain:
                    packer.pack(matrix)
                    advance()
            if not self._calibrated:
                return
            # Each matrix is fitted to what the already quantized layers before it produce.
            calibration = self._calibration(weights, _WEIGHT_WINDOW)
            with progress("Calibrating 4-bit weights", len(calibration.calls)) as advance:
                for matrix, importance in calibration.importances(advance):
                    if matrix in self._calibrated:
                        packer.pack(matrix, importance)

    def _calibration(self, weights: Weights, window: int) -> Calibration:
        assert not isinstance(self._model, Tower)
        text, window = self.calibration_text, min(window, self._model.max_context)
        tokens = [t for t in self._encode(text[: 4 << 20]) if t < self._model.vocab_size]
        if len(tokens) < _LEAST_CALIBRATION_TOKENS:
            raise OptionError(
                f"The calibration text has {len(tokens)} tokens. It needs at least "
                f"{_LEAST_CALIBRATION_TOKENS}, and a few thousand are better."
            )
        # A long text gives windows from all along it. Each starts as a prompt does.
        start = self._encode("")[:1]
        count = min(-(-len(tokens) // window), MAX_TOKENS // window)
        stride = len(tokens) // count
        rest = tokens[len(start) :]
        windows = [(start + rest[i * stride :][:stride])[:window] for i in range(count)]
        return Calibration(self.graph, weights, windows, resources().cpu(self._options))
