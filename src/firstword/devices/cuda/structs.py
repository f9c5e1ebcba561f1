"""Mirrors the declarations of kernels/arguments.cuh in ctypes, so that each is written once."""

import ctypes
import re
from struct import Struct
from typing import Any

from firstword.devices.cuda.compiler import SOURCES

_SOURCE = re.sub(r"//.*", "", (SOURCES / "arguments.cuh").read_text())

CONSTANTS = {name: int(value) for name, value in re.findall(r"int (k\w+) = (\d+);", _SOURCE)}
ENUMS: dict[str, list[str]] = {
    name: re.findall(r"\w+", values)
    for name, values in re.findall(r"enum class (\w+) \{(.*?)\}", _SOURCE, re.DOTALL)
}

# An enum's field takes the index of its value's name.
TYPES: dict[str, Any] = {
    "int": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
} | {name: type(name, (ctypes.c_int32,), {}) for name in ENUMS}


def _declare(name: str, body: str) -> None:
    fields = []
    for kind, pointer, names in re.findall(
        r"(\w+)(\*?) ([\w, \[\]]+);", body.replace("const ", "")
    ):
        item = ctypes.c_void_p if pointer else TYPES[kind]
        for field, count in re.findall(r"(\w+)(?:\[(\d+)\])?", names):
            fields.append((field, item * int(count) if count else item))
    TYPES[name] = type(name, (ctypes.Structure,), {"_fields_": fields})


for _declaration in re.findall(r"struct (\w+) \{(.*?)\};", _SOURCE, re.DOTALL):
    _declare(*_declaration)


def struct(name: str, **values: object) -> Any:
    """Makes a struct. An enum is given by its value's name, and a field that is left out is 0."""
    kinds = dict(TYPES[name]._fields_)
    for field, value in values.items():
        if names := ENUMS.get(kinds[field].__name__):
            values[field] = names.index(str(value))
    return TYPES[name](**values)


def packer(name: str) -> Struct:
    """Packs a struct of plain numbers from its fields in order, which is quicker than `struct`."""
    return Struct("".join(kind._type_ for _, kind in TYPES[name]._fields_))


def capacity(name: str, field: str) -> int:
    """The length of an array in a struct."""
    return len(getattr(TYPES[name](), field))
