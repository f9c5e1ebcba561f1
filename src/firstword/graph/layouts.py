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


# Four bits choose one of these levels. The first are twice the 4-bit floats of MXFP4 and NVFP4.
FLOAT4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# From this exponent on, MXFP4's largest level overflows a float.
_TOO_LARGE_EXPONENT = 253


@dataclass(frozen=True)
class Codes:
    """Quantized rows. Every array is [row, position along the row].

    A word of `quads` holds four unsigned codes. With two levels of scales, a scale covers 256
    weights and its multiples cover 32 or 16.
    """

    quads: Words
    scales: NDArray[Any]  # floats, or the bytes that are MXFP4's exponents
    offsets: NDArray[np.float16] | None = None
    scale_multiples: NDArray[Any] | None = None
    offset_multiples: NDArray[Any] | None = None
    levels: tuple[int, ...] = ()  # for the layout that keeps its levels beside its scales

    @property
    def are_finite(self) -> bool:
        if self.scales.dtype == np.uint8:
            return bool(self.scales.max() < _TOO_LARGE_EXPONENT)
        return all(x is None or np.isfinite(x).all() for x in (self.scales, self.offsets))


@dataclass(frozen=True)
class _Layout:
    bits: int
    groups: int  # how many quantization groups share one header, and so form a bundle
    header: dict[str, tuple[str, int]]  # the type and count of each field, for each row
    levels: tuple[int, ...] = ()  # what the codes stand for, if they are not evenly spaced
    scales_per_group: int = 1

    @cached_property
    def bundle(self) -> np.dtype[Any]:
        fields = self.header | {"codes": ("<u4", self.groups * self.bits)}
        return np.dtype(
            [(name, kind, (count, PANEL_ROWS)) for name, (kind, count) in fields.items()]
        )


_ONE, _TWO = ("<f2", 1), ("<f2", 2)
_OFFSETS = {"scales": _ONE, "offsets": _ONE}
_PADDED = {"scales": _ONE, "padding": _ONE}
# The sixteen levels belong to a whole bundle, though they are laid out as one for each row.
_TABLE = {"levels": ("i1", 1), "padding": ("i1", 3), "scales": ("<f4", 1)}
_LAYOUTS = {
    "q8": _Layout(8, 2, {"scales": _TWO}),
    "q5": _Layout(5, 2, {"scales": _TWO}),
    "q4": _Layout(4, 2, {"scales": _TWO}),
    "q5_offset": _Layout(5, 1, _OFFSETS),
    "q4_offset": _Layout(4, 1, _OFFSETS),
    "q6k": _Layout(6, 8, _PADDED | {"multiples": ("i1", 16)}, scales_per_group=2),
    "q5k": _Layout(5, 8, _OFFSETS | {"nibbles": ("<u4", 3)}),
    "q4k": _Layout(4, 8, _OFFSETS | {"nibbles": ("<u4", 3)}),
    "q3k": _Layout(3, 8, _PADDED | {"multiples": ("i1", 16)}, scales_per_group=2),
    "q2k": _Layout(2, 8, _OFFSETS | {"nibble_pairs": ("u1", 16)}, scales_per_group=2),
    "iq4_nl": _Layout(4, 2, {"scales": _TWO}, _IQ4_LEVELS),
    "iq4_xs": _Layout(4, 8, _PADDED | {"multiples": ("i1", 8)}, _IQ4_LEVELS),
    "mxfp4": _Layout(4, 4, {"scales": ("u1", 4)}, FLOAT4_LEVELS),
    "table": _Layout(4, 8, _TABLE | {"small_floats": ("u1", 16)}, scales_per_group=2),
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


def bundle_columns(layout: str) -> int:
    """How many columns share a header. A float layout has none."""
    return 1 if layout in FLOAT_LAYOUTS else _LAYOUTS[layout].groups * _GROUP_COLUMNS


def terms_per_group(layout: str) -> int:
    """How many scales and offsets a group has. Each adds one term to a product's sum."""
    if layout in FLOAT_LAYOUTS:
        return 1
    return _LAYOUTS[layout].scales_per_group * (2 if "offsets" in _LAYOUTS[layout].header else 1)


def _planes(bits: int) -> list[tuple[int, int, int, int, int]]:
    """Says where the pieces of codes narrower than a byte are kept.

    Each piece is (quad, first bit of its codes, word, first bit in the word's bytes, mask).
    """

    def plane(source: int, width: int, first_word: int) -> list[tuple[int, int, int, int, int]]:
        in_byte, mask = 8 // width, 0x01010101 * ((1 << width) - 1)
        return [(q, source, first_word + q // in_byte, q % in_byte * width, mask) for q in range(8)]

    if bits == 3:
        last_low = [(6 + i, 0, i, 6, 0x03030303) for i in range(2)]
        last_high = [(6 + i, 2, 2, 6 + i, 0x01010101) for i in range(2)]
        return plane(0, 3, 0)[:6] + last_low + last_high
    return plane(0, 4, 0) + plane(4, bits - 4, 4) if bits > 4 else plane(0, bits, 0)


def encode(name: str, codes: Codes, panels: Bytes) -> None:
    """Writes quantized rows into `panels`, in the layout `name`."""
    layout, rows = _LAYOUTS[name], len(codes.quads)
    words = quads = codes.quads.reshape(rows, -1, 8)
    if layout.bits < 8:
        words = np.zeros((*quads.shape[:2], layout.bits), np.uint32)
        for quad, source, word, target, mask in _planes(layout.bits):
            words[..., word] |= (quads[..., quad] >> source & mask) << target
    fields: Fields = {"codes": words.reshape(rows, -1), "scales": codes.scales}
    if codes.offsets is not None:
        fields["offsets"] = codes.offsets
    if codes.scale_multiples is not None:
        key = list(layout.header)[-1]
        fields[key] = _joined(key, codes.scale_multiples, codes.offset_multiples)

    panels[:] = 0
    bundles = panels.view(layout.bundle)
    for key, values in fields.items():
        by_row = bundles[key].transpose(0, 3, 1, 2)  # [panel, row, bundle, item]
        missing = len(panels) * PANEL_ROWS - rows, by_row[0, 0].size - values.shape[1]
        whole = np.pad(values, [(0, count) for count in missing]) if any(missing) else values
        by_row[:] = whole.reshape(by_row.shape)
    if codes.levels:
        bundles["levels"][..., : len(codes.levels)] = codes.levels


def _joined(key: str, scale: NDArray[Any], offset: NDArray[Any] | None) -> NDArray[Any]:
    """Gives the header field `key`, which holds these multiples of the scale and the offset."""
    if offset is None:
        return scale
    if key == "nibble_pairs":
        return np.asarray(scale | offset << 4)
    scale, offset = (x.reshape(len(x), -1, 8).astype(np.uint32) for x in (scale, offset))
    nibbles = np.stack([scale & 15, offset & 15, scale >> 4 | offset >> 4 << 2], axis=2)
    joined: Words = np.bitwise_or.reduce(nibbles << _NIBBLE_SHIFTS, 3)
    return joined.reshape(len(joined), -1)


def _multiples(fields: Fields) -> tuple[NDArray[Any], NDArray[Any]]:
    """Gives the multiples of the scale and the offset that a header holds, or else ones."""
    ones = np.ones((len(fields["codes"]), 1))
    if "nibbles" in fields:
        nibbles = fields["nibbles"].reshape(len(ones), -1, 3, 1) >> _NIBBLE_SHIFTS & 15
        scale, offset, high = (nibbles[:, :, i].reshape(len(ones), -1) for i in range(3))
        return scale | (high & 3) << 4, offset | high >> 2 << 4
    if "nibble_pairs" in fields:
        return fields["nibble_pairs"] & 15, fields["nibble_pairs"] >> 4
    if "small_floats" in fields:
        exponent, mantissa = np.divmod(fields["small_floats"].astype(np.int32), 16)
        return np.where(exponent, (16 + mantissa << exponent) // 2, mantissa), ones
    return fields.get("multiples", ones), ones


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
    codes = np.ascontiguousarray(quads).view(np.uint8).reshape(rows, -1)

    def spread(values: NDArray[Any]) -> Floats:
        return np.repeat(values.astype(np.float32), codes.shape[1] // values.shape[1], axis=1)

    stored, (scale_multiples, offset_multiples) = fields["scales"], _multiples(fields)
    if stored.dtype == np.uint8:
        stored = np.ldexp(1.0, stored.astype(np.int32) - 128)
    scales: Floats = spread(stored) * spread(scale_multiples)
    if "offsets" in fields:
        offsets: Floats = spread(fields["offsets"]) * spread(offset_multiples)
        return spread(codes) * scales + offsets
    if "levels" in fields:
        indices = codes.reshape(*fields["levels"].shape, -1)
        tables = np.repeat(bundles["levels"][:, :, 0], PANEL_ROWS, axis=0)
        levels = np.take_along_axis(tables, indices, axis=2).reshape(rows, -1)
    elif layout.levels:
        levels = np.array(layout.levels, np.int8)[codes]
    else:
        levels = codes.astype(np.int16) - (1 << layout.bits - 1)
    return levels.astype(np.float32) * scales
