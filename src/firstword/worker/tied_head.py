"""Finds out whether a model whose config ties its output layer to the embeddings really does.

Fine-tunes often train the two apart and leave the config as it was. transformers then uses both.
"""

import os
from collections.abc import Mapping

import numpy as np

from firstword.arrays import Bytes
from firstword.checkpoint.floats import dequantize
from firstword.checkpoint.store import Label, Store
from firstword.checkpoint.tensor_names import text_tensors
from firstword.checkpoint.tensors import StoredTensor, in_files
from firstword.models.decoder import HEAD_NAME, Decoder

_ROWS_AT_ONCE = 256


def has_own_head(
    model: Decoder,
    embedding: StoredTensor,
    stored: Mapping[str, StoredTensor],
    store: Store,
    name: str,
) -> bool:
    """Whether a tied model stores another output layer. The store caches the slow comparison."""
    heads = {key: tensor for key, tensor in stored.items() if key.endswith(HEAD_NAME)}
    head = text_tensors(heads).get(HEAD_NAME)
    if not model.tied or head is None or head == embedding:
        return False
    if head.shape != embedding.shape:
        return True

    def compare(memory: Bytes) -> None:
        starts = range(0, head.shape[0], _ROWS_AT_ONCE)
        memory[:] = not all(_are_equal(head, embedding, first) for first in starts)

    paths = sorted({os.path.realpath(tensor.path) for tensor in in_files([head, embedding])})
    stamp = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)]
    kind = "comparison of tied weights"
    return bool(store.fetch(Label(name, kind, embedding.path), (paths, kind), stamp, 1, compare)[0])


def _are_equal(head: StoredTensor, embedding: StoredTensor, first_row: int) -> bool:
    rows = min(_ROWS_AT_ONCE, head.shape[0] - first_row)
    a, b = (dequantize(x.read(first_row, rows), x.type, x.where) for x in (head, embedding))
    return np.array_equal(a, b)
