"""Describes where tensors lie in a model's files, and reads them a few rows at a time."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from firstword.arrays import Bytes
from firstword.errors import ModelError

DIGEST_BYTES = 16
_READ_BYTES = 4 << 20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    nbytes: int
    type: str
    shape: tuple[int, ...]
    # The GGUF converter has already transposed matrices to [output, input] and adjusted vectors,
    # for example by adding 1 to Gemma's norm weights.
    converted: bool = False
    # If this is not 0, the rows form this many attention heads, and in each the converter has put
    # the two rows that RoPE rotates together side by side. `read` restores transformers' order.
    interleaved_heads: int = 0

    @property
    def where(self) -> str:
        return f"{self.name} in {self.path}"

    def part(self, first_row: int, rows: int) -> "StoredTensor":
        """Returns a range of rows as a matrix. A stack of matrices counts as one tall matrix."""
        row_bytes = self.nbytes // math.prod(self.shape[:-1])
        offset = self.offset + first_row * row_bytes
        return replace(self, offset=offset, nbytes=rows * row_bytes, shape=(rows, self.shape[-1]))

    def read(self, first_row: int = 0, rows: int | None = None) -> Bytes:
        """Returns the stored bytes of a range of rows, as an array of [row, byte].

        The file is read rather than mapped, which keeps it out of our resident memory.
        """
        rows = self.shape[0] if rows is None else rows
        if not self.interleaved_heads:
            return self._read(first_row, rows)
        # Read whole heads, move the even rows of each before its odd rows, and cut out the range.
        head_rows = self.shape[0] // self.interleaved_heads
        before = first_row % head_rows
        heads = self._read(first_row - before, -(-(before + rows) // head_rows) * head_rows)
        halves = heads.reshape(-1, head_rows // 2, 2, heads.shape[1]).swapaxes(1, 2)
        return halves.reshape(heads.shape)[before : before + rows]

    def _read(self, first_row: int, rows: int) -> Bytes:
        row_bytes = self.nbytes // self.shape[0]
        data = np.empty((rows, row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first_row * row_bytes)
                complete = file.readinto(data.data.cast("B")) == data.nbytes
        except OSError as cause:
            raise ModelError(f"Cannot read {self.path}: {cause.strerror}.") from None
        if not complete:
            raise ModelError(f"{self.path} was cut short while we read it. Download it again.")
        return data


def digest_first_rows(tensors: Iterable[StoredTensor]) -> str:
    """Returns a short hash that is quick to make, and tells most fine-tunes of a model apart.

    It covers each tensor's name, type, shape and first row (all of a vector), and not the files'
    paths. Batch results record it, so changing it would stop older ones from resuming.
    """
    digest = hashlib.sha256()
    for tensor in _in_order(tensors):
        digest.update(f"{tensor.name} {tensor.type} {tensor.shape}".encode())
        digest.update(tensor.read(0, None if len(tensor.shape) == 1 else 1).tobytes())
    return digest.hexdigest()[:12]


def digest_all_rows(tensors: Iterable[StoredTensor]) -> bytes:
    """Hashes every byte of the tensors. Batch results record this too, so it must not change."""
    digest = xxhash.xxh3_128()
    for tensor in _in_order(tensors):
        rows = tensor.shape[0]
        rows_at_once = max(1, _READ_BYTES * rows // max(1, tensor.nbytes))
        for first in range(0, rows, rows_at_once):
            digest.update(tensor.read(first, min(rows_at_once, rows - first)).tobytes())
    return digest.digest()


def _in_order(tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
    return sorted(set(tensors), key=lambda tensor: (tensor.name, tensor.offset))


def by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    named: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if named.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(
                f"{named[tensor.name].where} is also in {tensor.path.name}. Download them again."
            )
    return named


def require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise ModelError(
            f"{path} is cut short: it has {size:,} bytes and needs {needed:,}. Download it again."
        )
