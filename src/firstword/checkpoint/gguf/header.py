"""Parses a GGUF header. The gguf package's reader takes seconds on a real vocabulary."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from firstword.checkpoint.tensors import StoredTensor, require_size
from firstword.errors import ModelError
from firstword.files import refuse_placeholder

# GGUF's ids for numeric value types map to the format codes of `struct`.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_ITEMS = 1 << 24
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[StoredTensor]


def file_type(metadata: dict[str, Any]) -> str:
    """The name of the format that most of a file's weights have, such as Q4_K_M."""
    from gguf.constants import LlamaFileType

    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    kind = metadata.get("general.file_type")
    return (isinstance(kind, int) and names.get(kind)) or "GGUF"


class UnfinishedHeaderError(ModelError):
    """The file ends before its header does."""


def read_header(path: Path, whole_size: int | None = None) -> Header:
    """Parses a header. For a file that is only partly downloaded, give its `whole_size`."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
            refuse_placeholder(path, start)
            if not start.startswith(b"GGUF"):
                raise ModelError(
                    f"{path} is not a GGUF file. Give a .gguf file, or the folder that holds "
                    "config.json."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data, whole_size or len(data)).header()
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror}.") from None
    except (struct.error, OverflowError):
        raise UnfinishedHeaderError(
            f"{path} is cut short or damaged in its header. Download it again."
        ) from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, whole_size: int) -> None:
        self._path, self._data, self._whole_size, self._at = path, data, whole_size, 4

    def header(self) -> Header:
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in (2, 3):
            self._refuse(f"has GGUF version {version}; we read 2 and 3, little-endian")
        metadata = {}
        for _ in range(self._counted(key_count)):
            [key] = self._strings(1)
            [metadata[key]] = self._values(self._numbers("I")[0], 1)
        entries: list[tuple[Any, ...]] = []
        for _ in range(self._counted(tensor_count)):
            [name], [rank] = self._strings(1), self._numbers("I")
            if not 1 <= rank <= 4:
                self._refuse(f"is damaged: {name!r:.80} has {rank} dimensions")
            entries.append((name, self._numbers(f"{rank}Q")[::-1], *self._numbers("IQ")))
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            self._refuse("is damaged: its alignment is not a positive number")
        self._at += -self._at % alignment
        return Header(metadata, [self._tensor(*entry) for entry in entries])

    def _tensor(self, name: str, shape: tuple[int, ...], kind: int, offset: int) -> StoredTensor:
        from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

        if kind not in GGML_QUANT_SIZES:
            self._refuse(f"stores {name!r:.80} in the unknown type {kind}. Try Q4_K_M or Q8_0")
        known = GGMLQuantizationType(kind)
        block_items, block_bytes = GGML_QUANT_SIZES[known]
        if shape[-1] % block_items or 0 in shape:
            self._refuse(f"is damaged: {name!r:.80} has no whole {known.name} blocks")
        nbytes = math.prod(shape) // block_items * block_bytes
        require_size(self._path, self._whole_size, self._at + offset + nbytes)
        return StoredTensor(name, self._path, self._at + offset, nbytes, known.name.lower(), shape)

    def _values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _NUMBERS:
            return list(self._numbers(f"{self._counted(count)}{_NUMBERS[kind]}"))
        if kind == _STRING:
            return self._strings(self._counted(count))
        if kind != _ARRAY or depth > 4:
            self._refuse(f"is damaged: it has a value of the unknown type {kind}")
        lists = (self._numbers("IQ") for _ in range(self._counted(count)))
        return [self._values(inner, length, depth + 1) for inner, length in lists]

    def _counted(self, count: int) -> int:
        """Returns `count`, unless it is more items than the rest of the file could hold."""
        if count > min(_MAX_ITEMS, len(self._data) - self._at):
            raise OverflowError
        return count

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._at)
        self._at += struct.calcsize(f"<{codes}")
        return values

    def _strings(self, count: int) -> list[str]:
        data, at, strings = self._data, self._at, []
        limit, length_at = len(data), _LENGTH.unpack_from
        for _ in range(count):
            [length] = length_at(data, at)
            at += 8 + length
            if at > limit or length > 8 * _MAX_ITEMS:
                raise OverflowError
            strings.append(data[at - length : at].decode(errors="replace"))
        self._at = at
        return strings

    def _refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"{self._path} {problem}.")
