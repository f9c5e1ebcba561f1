"""Unpacks GGUF's quantization blocks into integer codes and scales.

A quantization block holds 32 or 256 consecutive weights of a row, with their scales. The types in
`KEPT` keep their exact weights, and any other type is dequantized to floats. Codes are handled as
quads: 32-bit words that hold four codes, one in each byte.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstword.arrays import Bytes
from firstword.checkpoint.floats import SCALED, dequantize, split_factors
from firstword.graph.layouts import FLOAT4_LEVELS, Codes, Fields, Words


def _blocks(data: Bytes, **fields: str) -> Fields:
    """Splits quantization blocks into their fields, each an array of [row, block, item]."""
    blocks = data.view(np.dtype(list(fields.items())))
    return {name: blocks[name].copy() for name in fields}


def _by_row(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(len(array), -1)


def _unpacked(words: Words, bits: int, run: int) -> Words:
    """Unpacks codes of 1, 2 or 4 bits into quads.

    In each run of `run` words, the lowest bits of all the bytes hold the first codes, the next bits
    hold the codes after those, and so on.
    """
    runs, mask = words.reshape(len(words), -1, run), 0x01010101 * ((1 << bits) - 1)
    return _by_row(np.concatenate([runs >> shift & mask for shift in range(0, 8, bits)], axis=2))


def _joined(low: Words, high: Words, low_bits: int) -> Words:
    low |= high << low_bits
    return low


def _low_then_high(words: Words, run: int) -> Words:
    return _unpacked(words, bits=4, run=run)


def _bit_fields(data: Bytes, bits: int) -> Bytes:
    """Cuts each byte into numbers of so many bits, the lowest first."""
    return _by_row(data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1)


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


def _five_bits(block: Fields) -> Words:
    high = np.unpackbits(_by_row(block["high"]), axis=1, bitorder="little").view(np.uint32)
    return _joined(_low_then_high(block["codes"], 4), high, low_bits=4)


def _q5_0(data: Bytes) -> Codes:
    block = _blocks(data, scale="<f2", high="4u1", codes="4<u4")
    return Codes(_five_bits(block), block["scale"])


def _q5_1(data: Bytes) -> Codes:
    block = _blocks(data, scale="<f2", offset="<f2", high="4u1", codes="4<u4")
    return Codes(_five_bits(block), block["scale"], block["offset"])


def _mxfp4(data: Bytes) -> Codes:
    block = _blocks(data, exponent="u1", codes="4<u4")
    return Codes(_low_then_high(block["codes"], 4), block["exponent"])


def _q2_k(data: Bytes) -> Codes:
    block = _blocks(data, multiples="16u1", codes="16<u4", scale="<f2", minimum="<f2")
    quads, both = _unpacked(block["codes"], bits=2, run=8), _by_row(block["multiples"])
    return Codes(quads, block["scale"], -block["minimum"], both & 15, both >> 4)


def _q3_k(data: Bytes) -> Codes:
    block = _blocks(data, high="8<u4", low="16<u4", lows="2<u4", highs="<u4", scale="<f2")
    low, high = _unpacked(block["low"], bits=2, run=8), _unpacked(block["high"], bits=1, run=8)
    quads = _joined(low, high, low_bits=2)
    multiples = _low_then_high(block["lows"], 2) | _unpacked(block["highs"], bits=2, run=1) << 4
    return Codes(quads, block["scale"], scale_multiples=multiples.view(np.int8) - 32)


_SIX_BIT_MULTIPLES = {"scales": "4u1", "minimums": "4u1", "rest": "4u1"}


def _with_six_bit_multiples(block: Fields, quads: Words) -> Codes:
    """In Q4_K and Q5_K, each 32 weights have 6-bit multiples of a scale and of a minimum.

    The first four multiples are the low six bits of four bytes. The other four take their high two
    bits from the top of those bytes, and their low four bits from `rest`.
    """

    def multiples(first_four: Bytes, low_bits_of_others: NDArray[Any]) -> Bytes:
        others = low_bits_of_others | first_four >> 6 << 4
        return _by_row(np.concatenate([first_four & 63, others], axis=2))

    return Codes(
        quads,
        block["scale"],
        -block["minimum"],
        multiples(block["scales"], block["rest"] & 15),
        multiples(block["minimums"], block["rest"] >> 4),
    )


def _q4_k(data: Bytes) -> Codes:
    block = _blocks(data, scale="<f2", minimum="<f2", **_SIX_BIT_MULTIPLES, codes="32<u4")
    return _with_six_bit_multiples(block, _low_then_high(block["codes"], 8))


def _q5_k(data: Bytes) -> Codes:
    block = _blocks(
        data, scale="<f2", minimum="<f2", **_SIX_BIT_MULTIPLES, high="8<u4", low="32<u4"
    )
    low, high = _low_then_high(block["low"], 8), _unpacked(block["high"], bits=1, run=8)
    quads = _joined(low, high, low_bits=4)
    return _with_six_bit_multiples(block, quads)


def _q6_k(data: Bytes) -> Codes:
    block = _blocks(data, low="32<u4", high="16<u4", multiples="16i1", scale="<f2")
    low, high = _low_then_high(block["low"], 16), _unpacked(block["high"], bits=2, run=8)
    quads = _joined(low, high, low_bits=4)
    return Codes(quads, block["scale"], scale_multiples=_by_row(block["multiples"]))


def _iq4_xs(data: Bytes) -> Codes:
    block = _blocks(data, scale="<f2", highs="2u1", lows="4u1", codes="32<u4")
    multiples = _bit_fields(block["lows"], 4) | _bit_fields(block["highs"], 2) << 4
    quads = _low_then_high(block["codes"], 4)
    return Codes(quads, block["scale"], scale_multiples=multiples.view(np.int8) - 32)


def _nvfp4(data: Bytes) -> Codes:
    """Each 16 weights have an 8-bit float, which one more bit of mantissa makes a multiple."""
    block = _blocks(data, scales="4u1", codes="8<u4")
    stored = _by_row(block["scales"])
    multiples = np.where(stored == 0x7F, 0, stored << 1)  # llama.cpp reads that NaN as zero.
    scales = np.full((len(data), -(-stored.shape[1] // 16)), 2.0**-11, np.float32)
    quads = _low_then_high(block["codes"], 2)
    return Codes(quads, scales, scale_multiples=multiples, levels=FLOAT4_LEVELS)


def _scaled_nvfp4(data: Bytes) -> Codes:
    blocks, factors = split_factors(data)
    codes = _nvfp4(blocks)
    return replace(codes, scales=codes.scales * factors)


# The remaining types pack their weights more tightly than a product could unpack them. The gguf
# package decodes them, and dividing by their scales then gives back small whole numbers.


def _whole_numbers(data: Bytes, stored_type: str, steps: NDArray[Any]) -> NDArray[np.int8]:
    """Returns each weight divided by its step. The steps of a row cover it evenly."""
    weights = dequantize(data, stored_type, "A tensor").reshape(*steps.shape, -1)
    with np.errstate(all="ignore"):  # Under a step of zero, any number gives the right weight.
        return _by_row((weights / steps[..., None]).astype(np.int8))


def _ternary(stored_type: str, code_bytes: int, data: Bytes) -> Codes:
    scales = _blocks(data, codes=f"{code_bytes}u1", scale="<f2")["scale"]
    codes = _whole_numbers(data, stored_type, scales.astype(np.float32)) + 1 & 3
    ones = np.ones((len(data), 16 * scales.shape[1]), np.uint8)
    return Codes(codes.view(np.uint32), scales, -scales, ones, ones)


# An IQ1, IQ2 or IQ3 weight is its block's scale / 8, times an odd multiple, times one of these
# levels or its negative.
_IQ_LEVELS = {
    **dict.fromkeys(("iq1_s", "iq1_m"), (1, 7, 9)),
    **dict.fromkeys(("iq2_xxs", "iq2_xs", "iq2_s"), (8, 25, 43)),
    "iq3_xxs": (8, 24, 40, 56, 72, 88, 104, 124),
    "iq3_s": (8, 24, 40, 56, 72, 88, 104, 120),
}


def _iq_scales(stored_type: str, data: Bytes) -> tuple[NDArray[np.float16], NDArray[Any]]:
    """Returns each block's scale, and each multiple m as (m - 1) / 2."""
    if stored_type == "iq1_m":  # Its scale is made of the top nibbles of the multiples' words.
        words = _blocks(data, codes="48u1", words="4<u2")["words"]
        scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=2)
        return scales.view(np.float16), _by_row(words[..., None] >> np.arange(0, 12, 3) & 7)
    if stored_type == "iq1_s":
        block = _blocks(data, scale="<f2", codes="32u1", words="8<u2")
        return block["scale"], _by_row(block["words"] >> 12 & 7)
    if stored_type == "iq2_xxs":
        block = _blocks(data, scale="<f2", words="8<u8")
        return block["scale"], _by_row(block["words"] >> 60)
    if stored_type == "iq3_xxs":
        block = _blocks(data, scale="<f2", codes="64u1", words="8<u4")
        return block["scale"], _by_row(block["words"] >> 28)
    code_bytes, rest = {"iq2_xs": (64, 8), "iq2_s": (72, 8), "iq3_s": (104, 4)}[stored_type]
    block = _blocks(data, scale="<f2", codes=f"{code_bytes}u1", nibbles=f"{rest}u1")
    return block["scale"], _bit_fields(block["nibbles"], 4)


def _iq(stored_type: str, data: Bytes) -> Codes:
    stored_scales, halved = _iq_scales(stored_type, data)
    scales = stored_scales.astype(np.float32) / 8
    repeats = 16 * scales.shape[1] // halved.shape[1]
    multiples = np.repeat(2 * halved.astype(np.uint8) + 1, repeats, axis=1)
    numbers = _whole_numbers(data, stored_type, np.repeat(scales, 16, axis=1) * multiples)
    levels = tuple(sign * level for sign in (1, -1) for level in _IQ_LEVELS[stored_type])
    code_of = np.zeros(256, np.uint8)
    code_of[list(levels)] = range(len(levels))
    return Codes(code_of[numbers].view(np.uint32), scales, scale_multiples=multiples, levels=levels)


# These GGUF types run without being quantized again. Each maps to the name of our weight layout and
# the function that unpacks its quantization blocks.
KEPT: dict[str, tuple[str, Callable[[Bytes], Codes]]] = {
    "q8_0": ("q8", _q8_0),
    "q6_k": ("q6k", _q6_k),
    "q5_0": ("q5", _q5_0),
    "q4_0": ("q4", _q4_0),
    "q4_1": ("q4_offset", _q4_1),
    "q4_k": ("q4k", _q4_k),
    "q5_1": ("q5_offset", _q5_1),
    "q5_k": ("q5k", _q5_k),
    "q3_k": ("q3k", _q3_k),
    "q2_k": ("q2k", _q2_k),
    "iq4_nl": ("iq4_nl", _q4_0),  # Only the meaning of its codes differs from Q4_0.
    "iq4_xs": ("iq4_xs", _iq4_xs),
    "mxfp4": ("mxfp4", _mxfp4),
    "nvfp4": ("table", _nvfp4),
    SCALED + "nvfp4": ("table", _scaled_nvfp4),
    "tq1_0": ("q2k", partial(_ternary, "tq1_0", 52)),
    "tq2_0": ("q2k", partial(_ternary, "tq2_0", 64)),
    **{stored_type: ("table", partial(_iq, stored_type)) for stored_type in _IQ_LEVELS},
}
