"""Turns stored rows of any readable type into floats."""

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.errors import ModelError
from firstword.graph.layouts import FLOAT_LAYOUTS
from firstword.graph.packed import widen


def dequantize(data: Bytes, stored_type: str, where: str) -> Floats:
    if stored_type in FLOAT_LAYOUTS:
        return widen(data, stored_type)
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
