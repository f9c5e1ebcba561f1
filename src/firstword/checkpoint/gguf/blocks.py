"""Unpacks GGUF's quantization blocks into integer codes and scales.

A quantization block holds 32 or 256 consecutive weights of a row, with their scales. The types in
`KEPT` keep their exact codes, and any other type is dequantized to floats. Codes are handled as
quads: 32-bit words that hold four codes, one in each byte.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstword.arrays import Bytes
from firstword.graph.layouts import Codes, Words

_NIBBLES = 0x0F0F0F0F


def _blocks(data: Bytes, **fields: str) -> dict[str, NDArray[Any]]:
    """Splits quantization blocks into their fields, each an array of [row, block, item]."""
    blocks = data.view(np.dtype(list(fields.items())))
    return {name: blocks[name].copy() for name in fields}


def _by_row(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(len(array), -1)


def _low_then_high(words: Words, run: int) -> Words:
    """Unpacks 4-bit codes into quads.

    In each run of `run` words, the low nibbles hold the first half of the codes and the high
    nibbles hold the second half.
    """
    runs = words.reshape(len(words), -1, run)
    return _by_row(np.concatenate([runs & _NIBBLES, runs >> 4 & _NIBBLES], axis=2))


def _q8_0(data: Bytes) -> Codes:
    block = _blocks(data, scale="<f2", codes="8<u4")
    # Q8_0's codes are signed. Flipping each top bit adds 128, which makes them unsigned.
    return Codes(_by_row(block["codes"] ^ 0x80808080), block["scale"])


def _q4_0(data: Bytes) -> Codes:
    block = _blocks(data, scale="<f2", codes="4<u4")
    return Codes(_low_then_high(block["codes"], 4), block["scale"])


def _q4_1(data: Bytes) -> Codes:
    block = _blocks(data, scale="<f2", offset="<f2", codes="4<u4")
    return Codes(_low_then_high(block["codes"], 4), block["scale"], block["offset"])


def _q5_0(data: Bytes) -> Codes:
    block = _blocks(data, scale="<f2", high="4u1", codes="4<u4")
    high = np.unpackbits(_by_row(block["high"]), axis=1, bitorder="little").view(np.uint32)
    quads = _low_then_high(block["codes"], 4)
    quads |= high << 4
    return Codes(quads, block["scale"])


def _q4_k(data: Bytes) -> Codes:
    """Unpacks Q4_K, where each 32 weights have 6-bit multiples of a scale and of a minimum.

    The first four multiples are the low six bits of four bytes. The other four take their high two
    bits from the top of those bytes, and their low four bits from `rest`.
    """
    block = _blocks(
        data, scale="<f2", minimum="<f2", scales="4u1", minimums="4u1", rest="4u1", codes="32<u4"
    )

    def multiples(first_four: Bytes, low_bits_of_others: Bytes) -> Bytes:
        others = low_bits_of_others | first_four >> 6 << 4
        return _by_row(np.concatenate([first_four & 63, others], axis=2))

    return Codes(
        _low_then_high(block["codes"], 8),
        block["scale"],
        -block["minimum"],
        multiples(block["scales"], block["rest"] & 15),
        multiples(block["minimums"], block["rest"] >> 4),
    )


def _q6_k(data: Bytes) -> Codes:
    block = _blocks(data, low="32<u4", high="16<u4", multiples="16i1", scale="<f2")
    runs = block["high"].reshape(len(data), -1, 8)
    high = np.concatenate([runs >> shift & 0x03030303 for shift in (0, 2, 4, 6)], axis=2)
    quads = _low_then_high(block["low"], 16) | _by_row(high) << 4
    return Codes(quads, block["scale"], scale_multiples=_by_row(block["multiples"]))


# These GGUF types run without being quantized again. Each maps to the name of our weight layout and
# the function that unpacks its quantization blocks.
KEPT: dict[str, tuple[str, Callable[[Bytes], Codes]]] = {
    "q8_0": ("q8", _q8_0),
    "q6_k": ("q6k", _q6_k),
    "q5_0": ("q5", _q5_0),
    "q4_0": ("q4", _q4_0),
    "q4_1": ("q4_offset", _q4_1),
    "q4_k": ("q4k", _q4_k),
}
