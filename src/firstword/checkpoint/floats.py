"""Turns stored rows of any readable type into floats."""

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.errors import ModelError
from firstword.graph.layouts import FLOAT_LAYOUTS
from firstword.graph.packed import widen

# In a type with this prefix, each row of quantization blocks is followed by one f32, which
# multiplies all of the row's weights.
SCALED = "scaled_"


def split_factors(data: Bytes) -> tuple[Bytes, Floats]:
    """Splits the rows of a scaled type into their quantization blocks and a column of factors."""
    return data[:, :-4].copy(), data[:, -4:].copy().view(np.float32)


def dequantize(data: Bytes, stored_type: str, where: str) -> Floats:
    if stored_type in FLOAT_LAYOUTS:
        return widen(data, stored_type)
    if stored_type.startswith(SCALED):
        blocks, factors = split_factors(data)
        with np.errstate(all="ignore"):
            return dequantize(blocks, stored_type.removeprefix(SCALED), where) * factors
    import gguf

    try:
        with np.errstate(all="ignore"):  # packing reports values that are not finite
            floats = gguf.dequantize(data, gguf.GGMLQuantizationType[stored_type.upper()])
    except (KeyError, NotImplementedError):
        raise ModelError(
            f"{where} is stored as {stored_type.upper()}, which cannot be read. Use a checkpoint "
            "in BF16, F16 or F32, or a GGUF file such as Q4_K_M."
        ) from None
    return np.ascontiguousarray(floats, np.float32)
