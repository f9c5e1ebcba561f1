"""Joins a GGUF matrix to the `.scale` tensor that llama.cpp multiplies its products by.

NVFP4 files have one such factor for each matrix, or for each expert of a stack. Their
`.input_scale` tensors serve only to round activations to four bits, which we never do.
"""

import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from firstword.arrays import Bytes
from firstword.checkpoint.floats import SCALED
from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError


def join_factors(
    stored: Mapping[str, StoredTensor], own_names: Container[str]
) -> dict[str, StoredTensor]:
    """Joins each matrix to its `.scale`, unless that is among the family's `own_names`.

    Gemma 4 has weights of its own whose names end in `.scale`.
    """
    tensors = dict(stored)
    for name, factors in stored.items():
        stem, _, kind = name.rpartition(".")
        weight = stored.get(f"{stem}.weight")
        if not weight or len(weight.shape) < 2 or re.sub(r"^blk\.\d+\.", "", name) in own_names:
            continue
        if kind == "scale":
            tensors[weight.name] = _with_factors(weight, factors)
        if kind in ("scale", "input_scale"):
            del tensors[name]
    return tensors


def _with_factors(weight: StoredTensor, factors: StoredTensor) -> StoredTensor:
    count, tall = math.prod(weight.shape[:-2]), weight.tall
    if (factors.type, math.prod(factors.shape)) != ("f32", count):
        raise ModelError(
            f"{factors.where} is {factors.type.upper()} of shape {list(factors.shape)}, but "
            f"{weight.name} needs F32 of shape [{count}]. Convert the model again."
        )
    view = _WithFactors((tall, factors), rows_per_factor=weight.shape[-2])
    row_bytes = tall.nbytes // tall.shape[0] + 4
    return replace(weight.viewed(view, weight.shape, row_bytes), type=SCALED + weight.type)


@dataclass(frozen=True)
class _WithFactors:
    sources: tuple[StoredTensor, StoredTensor]
    rows_per_factor: int

    def read(self, first_row: int, rows: int) -> Bytes:
        weight, factors = self.sources
        owners = np.arange(first_row, first_row + rows) // self.rows_per_factor
        return np.hstack([weight.read(first_row, rows), factors.read().reshape(-1, 4)[owners]])
