"""Fits LoRA adapters to a base model's products, or says why one does not fit."""

import hashlib
import logging
import re
from collections.abc import Collection, Mapping
from typing import NoReturn

import numpy as np

from firstword.arrays import Floats
from firstword.checkpoint.adapter import Adapter, Changes
from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.floats import dequantize
from firstword.checkpoint.locate import is_named, locate_adapter
from firstword.checkpoint.peft import CONFIG
from firstword.checkpoint.pretrained import read_chat_template
from firstword.checkpoint.tensor_names import text_tensors
from firstword.checkpoint.tensors import StoredTensor, digest_all_rows
from firstword.config import EngineOptions
from firstword.errors import ModelError
from firstword.graph.graph import Call, Graph
from firstword.graph.layouts import FLOAT_LAYOUTS
from firstword.graph.ops.adapters import MAX_RANK, Adapt, LowRank
from firstword.graph.ops.delta_net import DeltaNet
from firstword.graph.ops.products import Product
from firstword.graph.rewrites.adapters import with_adapters
from firstword.graph.weights import Matrix
from firstword.models.decoder import HEAD_NAME
from firstword.worker.model_files import ModelFiles, is_encoder

log = logging.getLogger("firstword")

_ROWS_AT_ONCE = 1024
# A saved copy of a weight is unchanged if no row's relative error exceeds a tolerance.
_FLOAT_TOLERANCE = 0.01  # allows for bf16
_FINE_TOLERANCE = 0.02  # allows for 8 bits
_COARSE_TOLERANCE = 0.5  # allows for any quantization, but would hide most training
_NAMED_AS_ADAPTER = re.compile(r"(?<![a-z])(lora|adapter)(?![a-z])[^/]*\.gguf$", re.IGNORECASE)


def warn_of_unused_adapters(model: Checkpoint, used: Collection[Adapter] = ()) -> None:
    """Warns of adapter files beside whole weights, which may or may not have been merged in."""
    source = model.source
    if any(adapter.source.name == source.name for adapter in used):
        return
    found = [source.name] if CONFIG in source.filenames() else []
    if not model.name.endswith(".gguf") and not _NAMED_AS_ADAPTER.search(f"{model.name}.gguf"):
        found += filter(_NAMED_AS_ADAPTER.search, source.filenames())
    if found:
        remedy = "merge it" if is_encoder(model) else f"add --lora NAME={found[0]}"
        log.warning(
            "%s also holds an adapter, which is not applied. Unless it is merged into these "
            "weights already, %s.",
            *(model.name, remedy),
        )


class Adapters:
    """The adapters of `--lora`. In a step they have the numbers 1, 2 and so on, in this order."""

    def __init__(self, files: ModelFiles, options: EngineOptions, refresh: bool = False) -> None:
        self._files, given = files, options.lora or {}
        self.by_name = {name: locate_adapter(at, options, refresh) for name, at in given.items()}
        self._changes = [each.changes(files.config) for each in self.by_name.values()]
        self._adapts: dict[Product, Adapt] = {}
        self._fitted_to: list[Product] = []

    def warn_of_doubts(self) -> None:
        model = self._files.checkpoint
        warn_of_unused_adapters(model, self.by_name.values())
        for adapter in self.by_name.values():
            if adapter.base and not is_named(model.name, adapter.base):
                log.warning(
                    "The adapter %s was made for %s. Check that %s has the same weights.",
                    *(adapter.name, adapter.base, model.name),
                )

    def chat_templates(self) -> dict[str, str | None]:
        return {name: read_chat_template(each.source) for name, each in self.by_name.items()}

    def digests(self) -> dict[str, str]:
        """Hashes what each adapter does. Batch results record it, so its form must not change."""
        found = {}
        for name, changes in zip(self.by_name, self._changes, strict=True):
            tensors = [*changes.ups.values(), *changes.downs.values()]
            about = [(up.name, up.shape, changes.scales[up.name]) for up in changes.ups.values()]
            data = digest_all_rows(tensors) + repr(sorted(about)).encode()
            found[name] = hashlib.sha256(data).hexdigest()[:24]
        return found

    def added_to(self, graph: Graph) -> Graph:
        """Adds the adapters to a graph. Calls with the same products read their files only once."""
        if not self.by_name:
            return graph
        if (products := [op for op, _ in graph.calls_of(Product)]) != self._fitted_to:
            pairs = zip(self.by_name.values(), self._changes, strict=True)
            fits = [_Fit(adapter, changes, graph, self._files) for adapter, changes in pairs]
            self._fitted_to, self._adapts = products, {}
            for op, call in graph.calls_of(Product):
                if any(changes := [each for fit in fits for each in fit.read(call)]):
                    for_the_base = [None] * len(op.matrices)
                    self._adapts[op] = Adapt.of([*for_the_base, *changes], call.output.in_head)
        return with_adapters(graph, self._adapts)


class _Fit:
    """One adapter's matrices, under the names and in the row order of a graph's weights."""

    def __init__(self, adapter: Adapter, changes: Changes, graph: Graph, files: ModelFiles) -> None:
        self._adapter, self._changes, self._files = adapter, changes, files
        # A tied output layer has the embeddings' name in the graph, and its own in an adapter.
        *inner, self._head = (call for _, call in graph.calls_of(Product))
        self._names = {HEAD_NAME, *(matrix.name for call in inner for matrix in call.matrices)}
        self._ups = self._renamed(changes.ups)
        if not self._ups:
            raise ModelError(f"The adapter {adapter.name} changes no layer of a text model.")
        self._check_targets(graph)
        for name, copy in self._renamed(changes.copies).items():
            self._require_unchanged(name, copy)

    def read(self, call: Call) -> list[LowRank | None]:
        """Gives the change to each of the call's matrices: one, or one for each expert."""
        return [self._change(call, index, matrix) for index, matrix in enumerate(call.matrices)]

    def _change(self, call: Call, expert: int, matrix: Matrix) -> LowRank | None:
        if not (up := self._ups.get(HEAD_NAME if call is self._head else matrix.name)):
            return None
        down = self._changes.downs[up.name]
        *experts, rank, inputs = down.shape
        shape = *up.shape[:-1], inputs
        if shape != matrix.stored_shape or experts not in ([], [len(call.matrices)]):
            self._misfit(f"{up.name} is for a matrix of {shape}, and not {matrix.stored_shape}")
        if rank > MAX_RANK:
            self._adapter.refuse(f"a rank above {MAX_RANK}")
        own_down = _floats(down.part(expert * rank, rank) if experts else down)
        own_up = _floats(up, matrix.first_row, matrix.rows)
        return LowRank(own_down, own_up.T, self._changes.scales[up.name])

    def _renamed(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Renames and splits an adapter's tensors by the family's rules for the base's weights."""
        naming = self._files.decoder.naming
        if name := next((name for name in tensors if re.search(r"\.k?v?_b_proj\.", name)), None):
            self._adapter.refuse(f"a change to latent attention ({name})")
        try:
            renamed = text_tensors(tensors, naming.rules)
        except ModelError as cause:
            self._misfit(str(cause).partition(". Check")[0])
        known, prefix = self._names, naming.optional_prefix
        return {prefix + name if prefix + name in known else name: x for name, x in renamed.items()}

    def _check_targets(self, graph: Graph) -> None:
        layers = [op.recurrence for op, _ in graph.calls_of(DeltaNet)]
        is_reordered = any(each.value_heads != each.key_heads for each in layers)
        is_mixed = self._adapter.is_gguf != self._files.checkpoint.is_gguf
        for name in self._ups:
            if is_reordered and is_mixed and ".linear_attn." in name:
                raise ModelError(
                    f"The adapter {self._adapter.name} changes DeltaNet layers, whose heads GGUF "
                    "files may put in another order. Give both it and its base as GGUF, or neither."
                )
            if name not in self._names:
                self._misfit(f"it changes {name}, and the model has no such linear layer")

    def _require_unchanged(self, name: str, copy: StoredTensor) -> None:
        """Refuses a whole weight that differs from the base's. peft saves untrained ones too."""
        decoder = self._files.decoder
        own = text_tensors(self._files.checkpoint.tensors(), decoder.naming.rules)
        tables = [HEAD_NAME, decoder.embedding.name]
        names = [name, *tables] if name in tables and decoder.tied else [name]
        names += [each.removeprefix(decoder.optional_prefix) for each in names]
        original = next((own[each] for each in names if each in own), None)
        trained = self._changes.trains_copies
        if not original or original.shape != copy.shape or not _is_close(copy, original, trained):
            what = "replaced embeddings" if name in tables else "a replaced weight"
            self._adapter.refuse(f"{what} ({name})")

    def _misfit(self, problem: str) -> NoReturn:
        adapter = self._adapter
        remedy = f"It was made for {adapter.base}." if adapter.base else "Give its own base model."
        raise ModelError(
            f"The adapter {adapter.name} does not fit {self._files.checkpoint.name}: {problem}. "
            f"{remedy}"
        )


def _floats(tensor: StoredTensor, first_row: int = 0, rows: int | None = None) -> Floats:
    values = dequantize(tensor.read(first_row, rows), tensor.type, tensor.where)
    if not np.isfinite(values).all():
        raise ModelError(f"{tensor.where} holds NaN or infinite values. Its training has failed.")
    return values


def _is_close(copy: StoredTensor, original: StoredTensor, may_be_trained: bool) -> bool:
    tolerance = _FLOAT_TOLERANCE
    if quantized := {copy.type, original.type} - FLOAT_LAYOUTS.keys():
        is_strict = may_be_trained or quantized == {"q8_0"}
        tolerance = _FINE_TOLERANCE if is_strict else _COARSE_TOLERANCE
    for first in range(0, copy.shape[0], _ROWS_AT_ONCE):
        rows = min(_ROWS_AT_ONCE, copy.shape[0] - first)
        theirs, ours = _floats(copy, first, rows), _floats(original, first, rows)
        if (np.linalg.norm(theirs - ours, axis=1) > tolerance * np.linalg.norm(ours, axis=1)).any():
            return False
    return True
