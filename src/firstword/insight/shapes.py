"""A model's sizes, from its config or GGUF header alone."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from firstword.checkpoint.locate import locate
from firstword.checkpoint.matching import match_tensors
from firstword.checkpoint.quantized import expected_types
from firstword.config import EngineOptions
from firstword.devices.device import Device
from firstword.files import read_model_json
from firstword.graph.graph import Graph
from firstword.graph.packed import packed_bytes
from firstword.graph.rewrites.kv_compression import with_kv_format
from firstword.graph.tracer import trace
from firstword.graph.weights import Matrix
from firstword.models import build_model, text_settings
from firstword.models.decoder import Decoder
from firstword.worker.model_files import require_generator
from firstword.worker.packing import choose_layouts
from firstword.worker.resources import resources
from firstword.worker.work import StepWork

_LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_LLAMA_KEYS = "num_key_value_heads", "intermediate_size", "vocab_size", "max_position_embeddings"
BUILT_IN = {  # the hub gates these
    "llama-2-7b": _LLAMA | dict(zip(_LLAMA_KEYS, (32, 11008, 32000, 4096), strict=True)),
    "llama-3.1-8b": _LLAMA | dict(zip(_LLAMA_KEYS, (8, 14336, 128256, 131072), strict=True)),
}
_FLOATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Shape:
    model: Decoder
    graph: Graph
    layouts: dict[Matrix, str]
    weight_format: str
    kv_cache: str
    device: Device

    @cached_property
    def work(self) -> StepWork:
        return StepWork.of(self.graph, self.layouts, self.device)

    @property
    def weight_bytes(self) -> int:
        vectors = sum(4 * vector.size for vector in self.graph.vectors)
        return packed_bytes(self.layouts) + vectors


def read_shape(name: str, options: EngineOptions, weights: str) -> Shape:
    """Reads a model's sizes without its weights. `weights` is a value of --weights, or f16."""
    path, checkpoint = Path(os.path.expanduser(name)), None
    values: dict[str, Any]
    if name.lower() in BUILT_IN and not os.path.exists(path):
        values = BUILT_IN[name.lower()]
    elif path.suffix == ".json" and os.path.isfile(path):
        values = read_model_json(path)
    else:
        checkpoint = locate(name, options)
        require_generator(checkpoint)
        values = checkpoint.config()
    config = text_settings(values, name)
    model = build_model(config)
    dtype = config.get("dtype", config.get("torch_dtype", values.get("torch_dtype")))
    expected_type = expected_types(values, name, _FLOATS.get(str(dtype), "bf16"))
    graph, device = trace(model.forward), resources().device(options)
    device.limits.check(graph, name)
    graph = with_kv_format(graph, options.kv_cache, {})
    stored = {matrix: expected_type(matrix) for matrix in graph.matrices}
    label = "q8" if weights == "auto" else weights
    if weights == "f16":
        stored, weights = dict.fromkeys(stored, "f16"), "full"
    elif checkpoint and (listed := checkpoint.listed_tensors()):
        tensors = match_tensors(graph.weights, listed, model.naming, name)
        stored = {matrix: tensors[matrix].type for matrix in stored}
        label = checkpoint.stored_as if weights == "auto" else weights
    else:
        weights = label
    layouts = choose_layouts(graph, stored.__getitem__, weights)
    return Shape(model, graph, layouts, label, options.kv_cache, device)
