"""Estimates what JSON will take in memory, before it is parsed."""

import numpy as np

_VALUE_BYTES, _CONTAINER_BYTES = 64, 200
_OTHER_BYTES = bytes(set(range(256)) - set(b'",[{'))


def structure_bytes(data: bytes) -> int:
    """Returns the size of the values, lists and objects. What is inside a string is only text."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _OTHER_BYTES), np.uint8)
    is_in_string = np.logical_xor.accumulate(marks == ord('"'))
    commas, lists, objects = map(marks[~is_in_string].tobytes().count, b",[{")
    return commas * _VALUE_BYTES + (lists + objects) * _CONTAINER_BYTES
