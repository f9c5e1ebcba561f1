"""Streams stored tensors into the kernels' layouts, never holding a second copy of them."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError
from firstword.hardware import reserve
from firstword.ops.interface import Bytes, Matrix, Vector, Weight
from firstword.ops.isa import Isa
from firstword.ops.packed import (
    FLOAT_LAYOUTS,
    PANEL_ROWS,
    PackedMatrix,
    Weights,
    panels_shape,
    widen,
)

_READ_BYTES = 512 << 10  # stays in L2 between the read and the packing


def choose_layout(matrix: Matrix, stored_type: str, weight_format: str) -> str:
    return stored_type if weight_format == "full" or matrix.keep_floats else "q8"


def packed_bytes(layouts: Mapping[Matrix, str]) -> int:
    return sum(math.prod(panels_shape(to, m.rows, m.columns)) for m, to in layouts.items())


def choose_layouts(tensors: Mapping[Weight, StoredTensor], weight_format: str) -> dict[Matrix, str]:
    for tensor in tensors.values():
        if tensor.type not in FLOAT_LAYOUTS:
            raise ModelError(
                f"{tensor.name} in {tensor.path} is stored as {tensor.type.upper()}. Use a "
                "checkpoint in BF16, F16 or F32."
            )
    return {
        weight: choose_layout(weight, tensor.type, weight_format)
        for weight, tensor in tensors.items()
        if isinstance(weight, Matrix)
    }


def pack_weights(
    tensors: Mapping[Weight, StoredTensor], layouts: Mapping[Matrix, str], isa: Isa, threads: int
) -> Weights:
    weights = Weights()
    memory = reserve(packed_bytes(layouts))
    for matrix, layout in layouts.items():
        shape = panels_shape(layout, matrix.rows, matrix.columns)
        panels, memory = np.split(memory, [math.prod(shape)])
        weights.matrices[matrix] = PackedMatrix(
            layout, matrix.rows, matrix.columns, panels.reshape(shape)
        )
    for vector, tensor in tensors.items():
        if isinstance(vector, Vector):
            data = tensor.read(vector.first_row, vector.rows)
            weights.vectors[vector] = widen(data, tensor.type).ravel()
            if not np.isfinite(weights.vectors[vector]).all():
                raise _not_finite(tensor)

    def pack(matrix: Matrix) -> None:
        tensor, packed = tensors[matrix], weights.matrices[matrix]
        row_bytes = tensor.nbytes // math.prod(tensor.shape) * matrix.columns
        step = max(1, _READ_BYTES // row_bytes // PANEL_ROWS) * PANEL_ROWS
        for first in range(0, matrix.rows, matrix.rows if matrix.transposed else step):
            if matrix.transposed:
                rows = _read_transposed(matrix, tensor)
            else:
                rows = tensor.read(matrix.first_row + first, min(step, matrix.rows - first))
            if not packed.fill(isa, first, rows, tensor.type):
                raise _not_finite(tensor)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(pack, layouts))
    return weights


def _read_transposed(matrix: Matrix, tensor: StoredTensor) -> Bytes:
    items = tensor.read().view(np.uint32 if tensor.type == "f32" else np.uint16)
    return np.ascontiguousarray(items.T[matrix.first_row :][: matrix.rows]).view(np.uint8)


def _not_finite(tensor: StoredTensor) -> ModelError:
    return ModelError(
        f"{tensor.name} in {tensor.path} holds NaN, infinite or enormous values. "
        "The file is damaged: download it again."
    )
