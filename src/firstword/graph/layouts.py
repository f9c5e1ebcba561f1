"""The layouts of packed weights, which every device reads, written and decoded in NumPy.

csrc/kernels/layouts.h describes their bytes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstword.arrays import Bytes, Floats

Words = NDArray[np.uint32]
Fields = dict[str, NDArray[Any]]
PANEL_ROWS = 16
FLOAT_LAYOUTS = {"f32": 4, "f16": 2, "bf16": 2}  # the bytes of a weight
_GROUP_COLUMNS = 32


@dataclass(frozen=True)
class Codes:
    """Quantized rows. Every array is [row, position along the row].

    A word of `quads` holds four unsigned codes. With two levels of scales, a scale covers 256
    weights and its multiples cover 32 or 16.
    """

    quads: Words
    scales: NDArray[np.float16]
    offsets: NDArray[np.float16] | None = None
    scale_multiples: NDArray[Any] | None = None
    offset_multiples: NDArray[Any] | None = None


@dataclass(frozen=True)
class _Layout:
    bits: int
    groups: int  # in a bundle
    header: dict[str, tuple[str, int]]  # the type and count of each field, for each row

    @cached_property
    def bundle(self) -> np.dtype[Any]:
        fields = self.header | {"codes": ("<u4", self.groups * self.bits)}
        return np.dtype(
            [(name, kind, (count, PANEL_ROWS)) for name, (kind, count) in fields.items()]
        )


_ONE, _TWO = ("<f2", 1), ("<f2", 2)
_LAYOUTS = {
    "q8": _Layout(8, 2, {"scales": _TWO}),
    "q5": _Layout(5, 2, {"scales": _TWO}),
    "q4": _Layout(4, 2, {"scales": _TWO}),
    "q4_offset": _Layout(4, 1, {"scales": _ONE, "offsets": _ONE}),
    "q4k": _Layout(4, 8, {"scales": _ONE, "offsets": _ONE, "nibbles": ("<u4", 3)}),
    "q6k": _Layout(6, 8, {"scales": _ONE, "padding": _ONE, "multiples": ("i1", 16)}),
}
_NIBBLE_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)


def panels_shape(layout: str, rows: int, columns: int) -> tuple[int, int]:
    """How many panels a matrix takes in a layout, and the bytes of each."""
    if layout in FLOAT_LAYOUTS:
        panel_bytes = PANEL_ROWS * columns * FLOAT_LAYOUTS[layout]
    else:
        bundles = -(-columns // (_LAYOUTS[layout].groups * _GROUP_COLUMNS))
        panel_bytes = bundles * _LAYOUTS[layout].bundle.itemsize
    return -(-rows // PANEL_ROWS), panel_bytes


def _planes(bits: int) -> list[tuple[int, int, int, int, int]]:
    """Says where codes narrower than a byte are kept: the low nibbles, then any higher bits.

    Each piece is (quad, first bit of its codes, word, first bit in the word's bytes, mask).
    """
    low = [(quad, 0, quad // 2, quad % 2 * 4, 0x0F0F0F0F) for quad in range(8)]
    width = bits - 4
    mask = 0x01010101 * ((1 << width) - 1)
    high = [(quad, 4, 4 + quad * width // 8, quad * width % 8, mask) for quad in range(8)]
    return low + high if width else low


def encode(name: str, codes: Codes, panels: Bytes) -> None:
    layout, rows = _LAYOUTS[name], len(codes.quads)
    words = quads = codes.quads.reshape(rows, -1, 8)
    if layout.bits < 8:
        words = np.zeros((*quads.shape[:2], layout.bits), np.uint32)
        for quad, source, word, target, mask in _planes(layout.bits):
            words[..., word] |= (quads[..., quad] >> source & mask) << target
    fields: Fields = {"codes": words.reshape(rows, -1), "scales": codes.scales}
    if codes.offsets is not None:
        fields["offsets"] = codes.offsets
    if codes.scale_multiples is not None and codes.offset_multiples is not None:
        scale = codes.scale_multiples.reshape(rows, -1, 8).astype(np.uint32)
        offset = codes.offset_multiples.reshape(rows, -1, 8).astype(np.uint32)
        nibbles = np.stack([scale & 15, offset & 15, scale >> 4 | offset >> 4 << 2], axis=2)
        fields["nibbles"] = np.bitwise_or.reduce(nibbles << _NIBBLE_SHIFTS, 3).reshape(rows, -1)
    elif codes.scale_multiples is not None:
        fields["multiples"] = codes.scale_multiples

    panels[:] = 0
    bundles = panels.view(layout.bundle)
    for key, values in fields.items():
        by_row = bundles[key].transpose(0, 3, 1, 2)  # [panel, row, bundle, item]
        missing = len(panels) * PANEL_ROWS - rows, by_row[0, 0].size - values.shape[1]
        whole = np.pad(values, [(0, count) for count in missing]) if any(missing) else values
        by_row[:] = whole.reshape(by_row.shape)


def decode(name: str, panels: Bytes) -> Floats:
    """Gives the weights as [row, column], padding included."""
    layout, rows = _LAYOUTS[name], len(panels) * PANEL_ROWS
    bundles = panels.view(layout.bundle)
    fields: Fields = {
        key: bundles[key].transpose(0, 3, 1, 2).reshape(rows, -1)
        for key in (*layout.header, "codes")
    }
    quads = words = fields["codes"].reshape(rows, -1, layout.bits)
    if layout.bits < 8:
        quads = np.zeros((*words.shape[:2], 8), np.uint32)
        for quad, source, word, target, mask in _planes(layout.bits):
            quads[..., quad] |= (words[..., word] >> target & mask) << source
    codes = np.ascontiguousarray(quads).view(np.uint8).reshape(rows, -1).astype(np.float32)

    def spread(values: NDArray[Any]) -> Floats:
        return np.repeat(values.astype(np.float32), codes.shape[1] // values.shape[1], axis=1)

    scales = spread(fields["scales"])
    if "multiples" in fields:
        scales *= spread(fields["multiples"])
    if "offsets" not in fields:
        return (codes - (1 << layout.bits - 1)) * scales
    offsets = spread(fields["offsets"])
    if "nibbles" in fields:
        nibbles = fields["nibbles"].reshape(rows, -1, 3, 1) >> _NIBBLE_SHIFTS & 15
        scales *= spread((nibbles[:, :, 0] | (nibbles[:, :, 2] & 3) << 4).reshape(rows, -1))
        offsets *= spread((nibbles[:, :, 1] | nibbles[:, :, 2] >> 2 << 4).reshape(rows, -1))
    return codes * scales + offsets
