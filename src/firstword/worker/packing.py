"""Streams stored tensors into the kernels' layouts, never holding a second copy of them."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from decimal import Context, Decimal
from functools import partial

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.checkpoint.floats import SCALED, dequantize
from firstword.checkpoint.gguf.blocks import KEPT
from firstword.checkpoint.tensors import StoredTensor
from firstword.devices.cpu.device import CpuDevice
from firstword.errors import ModelError
from firstword.graph.graph import Graph
from firstword.graph.layouts import FLOAT_LAYOUTS, PANEL_ROWS, panels_shape
from firstword.graph.packed import PackedMatrix, widen
from firstword.graph.weights import Matrix, Vector, Weight

_READ_BYTES = 512 << 10  # stays in L2 between the read and the packing
# Under `--weights full` these stay as they are, and every other quantized type becomes f32.
_NEVER_FLOATS = ("q8_0", "q6_k", "q5_0", "q4_0", "q4_1", "q4_k")
_NOTABLE_GROWTH = 1.1


def choose_layout(matrix: Matrix, stored_type: str, weight_format: str, in_layer: bool) -> str:
    """Chooses how a matrix is packed.

    Under q4 the embeddings and the output layer keep 8 bits, since their errors cost the most.
    """
    own_layout = KEPT[stored_type][0] if stored_type in KEPT else "q8"
    is_small = _weight_bytes(own_layout) <= _weight_bytes("q4_offset")
    if weight_format == "q4" and in_layer and not matrix.keep_floats and not is_small:
        return "q4_offset"
    if stored_type in (_NEVER_FLOATS if weight_format == "full" else KEPT):
        return own_layout
    if stored_type not in FLOAT_LAYOUTS:
        return "f32" if weight_format == "full" else "q8"
    return "q8" if weight_format in ("q8", "q4") and not matrix.keep_floats else stored_type


def _weight_bytes(layout: str) -> float:
    return panels_shape(layout, PANEL_ROWS, columns=256)[1] / (PANEL_ROWS * 256)


def needs_importance(layout: str, stored_type: str) -> bool:
    return layout == "q4_offset" and stored_type != "q4_1"


def choose_layouts(
    graph: Graph, stored_type: Callable[[Matrix], str], weight_format: str
) -> dict[Matrix, str]:
    in_layers = {m for call in graph.calls if not call.output.in_head for m in call.matrices}
    return {
        matrix: choose_layout(matrix, stored_type(matrix), weight_format, matrix in in_layers)
        for matrix in graph.matrices
    }


def widened_types(
    tensors: Mapping[Weight, StoredTensor], layouts: Mapping[Matrix, str]
) -> dict[str, tuple[int, int]]:
    """Gives the stored and the packed bytes of each quantized type whose layout is notably wider.

    Padding is not counted, and neither are the floats that `--weights full` asks for.
    """
    sizes: dict[str, tuple[int, int]] = {}
    for matrix, layout in layouts.items():
        tensor = tensors[matrix]
        if tensor.type not in FLOAT_LAYOUTS and layout not in FLOAT_LAYOUTS:
            name = tensor.type.removeprefix(SCALED).upper()
            stored, packed = sizes.get(name, (0, 0))
            stored += tensor.nbytes * matrix.rows // matrix.stored_shape[0]
            sizes[name] = stored, packed + int(matrix.rows * matrix.columns * _weight_bytes(layout))
    return {name: both for name, both in sizes.items() if both[1] > _NOTABLE_GROWTH * both[0]}


def read_vectors(tensors: Mapping[Weight, StoredTensor]) -> dict[Vector, Floats]:
    vectors = {}
    for vector, tensor in tensors.items():
        if isinstance(vector, Vector):
            data, float_type = _as_floats(tensor.read(), tensor)
            values = widen(data, float_type).reshape(tensor.shape)
            values = values[vector.first_row :][: vector.rows]
            if vector.adjust == "finite":  # a bound that is off is stored as an infinity
                values = np.nan_to_num(values, nan=np.nan)
            if not np.isfinite(values).all():
                raise _not_finite(tensor)
            vectors[vector] = values if tensor.converted else _adjusted(vector, values)
    return vectors


def _adjusted(vector: Vector, values: Floats) -> Floats:
    if vector.adjust == "negative_exp":  # not by libm, whose results depend on the machine
        return np.array(
            [-float(Decimal(x).exp(Context(prec=24))) for x in values.clip(-80, 80).tolist()],
            np.float32,
        )
    return values + np.float32(1) if vector.adjust == "plus_one" else values


class Packer:
    def __init__(
        self,
        tensors: Mapping[Weight, StoredTensor],
        matrices: Mapping[Matrix, PackedMatrix],
        cpu: CpuDevice,
        pool: ThreadPoolExecutor,
    ) -> None:
        self._tensors, self._matrices, self._cpu, self._pool = tensors, matrices, cpu, pool

    def pack(self, matrix: Matrix, importance: Floats | None = None) -> None:
        tensor = self._tensors[matrix]
        step = max(1, _READ_BYTES // (2 * matrix.columns) // PANEL_ROWS) * PANEL_ROWS
        if matrix.transposed and not tensor.converted:
            step = matrix.rows
        chunks = [range(matrix.rows)[first:][:step] for first in range(0, matrix.rows, step)]
        if not all(self._pool.map(partial(self._pack_rows, matrix, importance), chunks)):
            raise _not_finite(tensor)

    def _pack_rows(self, matrix: Matrix, importance: Floats | None, rows: range) -> bool:
        tensor, packed = self._tensors[matrix], self._matrices[matrix]
        if matrix.transposed and not tensor.converted:
            data, float_type = _as_floats(tensor.read(), tensor)
            items = data.view(np.uint32 if float_type == "f32" else np.uint16)
            data = np.ascontiguousarray(items.T[matrix.first_row :][: matrix.rows]).view(np.uint8)
        else:
            data = tensor.read(matrix.first_row + rows.start, len(rows))
            if tensor.type in KEPT and KEPT[tensor.type][0] == packed.layout and importance is None:
                return packed.fill_codes(rows.start, KEPT[tensor.type][1](data))
            data, float_type = _as_floats(data, tensor)
        return self._cpu.pack(data, float_type, packed.part(rows.start, len(rows)), importance)


def _as_floats(data: Bytes, tensor: StoredTensor) -> tuple[Bytes, str]:
    if tensor.type in FLOAT_LAYOUTS:
        return data, tensor.type
    return dequantize(data, tensor.type, tensor.where).view(np.uint8), "f32"


def _not_finite(tensor: StoredTensor) -> ModelError:
    return ModelError(
        f"{tensor.where} holds NaN, infinite or enormous values. "
        "The file is damaged: download it again."
    )
