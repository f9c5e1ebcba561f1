"""Describes where tensors lie in a model's files, and reads them a few rows at a time."""

import hashlib
import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from firstword.arrays import Bytes
from firstword.checkpoint.floats import dequantize
from firstword.errors import ModelError
from firstword.graph.layouts import FLOAT_LAYOUTS

DIGEST_BYTES = 16
_READ_BYTES = 4 << 20
_SKIPPED_BYTES = 8 << 10  # Reading this much costs less than opening the file once more.


class View(Protocol):
    """Rows that are computed from other tensors when they are read. A view must be hashable."""

    @property
    def sources(self) -> tuple["StoredTensor", ...]: ...

    def read(self, first_row: int, rows: int) -> Bytes:
        """Returns a range of rows as a contiguous array of [row, byte]."""


@dataclass(frozen=True)
class StoredTensor:
    """Says where a tensor's bytes lie. Only `read` touches the file."""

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
    # If there is a view, `offset` counts bytes in its rows, which have `view_row_bytes` each, and
    # `path` serves only for messages.
    view: View | None = None
    view_row_bytes: int = 0

    @property
    def where(self) -> str:
        return f"{self.name} in {self.path}"

    @property
    def tall(self) -> "StoredTensor":
        """A stack of matrices as one tall matrix. A matrix or a vector stays as it is."""
        return self.part(0, math.prod(self.shape[:-1])) if len(self.shape) > 2 else self

    def viewed(self, view: View, shape: tuple[int, ...], row_bytes: int) -> "StoredTensor":
        """Returns a tensor with this one's name and type, whose rows come from `view`."""
        rows = math.prod(shape[:-1]) if len(shape) > 1 else shape[0]
        return replace(
            self,
            offset=0,
            nbytes=rows * row_bytes,
            shape=shape,
            interleaved_heads=0,
            view=view,
            view_row_bytes=row_bytes,
        )

    def part(self, first_row: int, rows: int) -> "StoredTensor":
        """Returns a range of rows as a matrix. A stack of matrices counts as one tall matrix."""
        if self.interleaved_heads and len(self.shape) == 2:
            return self.rows_at(range(first_row, first_row + rows))
        row_bytes = self.nbytes // math.prod(self.shape[:-1])
        offset = self.offset + first_row * row_bytes
        return replace(self, offset=offset, nbytes=rows * row_bytes, shape=(rows, self.shape[-1]))

    def rows_at(self, indices: Sequence[int]) -> "StoredTensor":
        """Returns the matrix made of these rows in this order, or the vector of these numbers.

        A stack of matrices counts as one tall matrix.
        """
        tall = self.tall
        # A range is never spelled out, because its two ends show whether it fits.
        listed = [*indices[:1], *indices[-1:]] if isinstance(indices, range) else indices
        order = np.asarray(listed, np.int32)
        if not len(order) or order.min() < 0 or order.max() >= tall.shape[0]:
            raise ModelError(
                f"{self.where} has shape {list(self.shape)}, which lacks rows that the config "
                "needs. Check that they belong together."
            )
        if len(tall.shape) == 1 and self.type not in FLOAT_LAYOUTS:
            tall = replace(tall.part(0, 1).transposed(), shape=tall.shape)
        view = _Reordered(tall, indices if isinstance(indices, range) else order.tobytes())
        return tall.viewed(view, (len(indices), *tall.shape[1:]), tall.nbytes // tall.shape[0])

    def transposed(self) -> "StoredTensor":
        """Returns a matrix with its rows and columns swapped. A quantized one becomes f32."""
        if len(self.shape) != 2:
            raise ModelError(
                f"{self.where} has shape {list(self.shape)}, but the config needs a matrix. "
                "Check that they belong together."
            )
        rows, columns = self.shape
        float_type = self.type if self.type in FLOAT_LAYOUTS else "f32"
        swapped = self.viewed(_Transposed(self), (columns, rows), rows * FLOAT_LAYOUTS[float_type])
        return replace(swapped, type=float_type)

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
        start, size = self.offset + first_row * row_bytes, rows * row_bytes
        if self.view:
            # A reshaped tensor's rows need not be those of its view.
            first, skipped = divmod(start, self.view_row_bytes)
            covering = self.view.read(first, -(-(skipped + size) // self.view_row_bytes))
            return covering.reshape(-1)[skipped:][:size].reshape(rows, row_bytes)
        data = np.empty((rows, row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                complete = file.readinto(data.data.cast("B")) == data.nbytes
        except OSError as cause:
            raise ModelError(f"Cannot read {self.path}: {cause.strerror}.") from None
        if not complete:
            raise ModelError(f"{self.path} was cut short while we read it. Download it again.")
        return data


@dataclass(frozen=True)
class _Reordered:
    source: StoredTensor
    indices: range | bytes = field(repr=False)  # Bytes hold int32, and remember their hash.

    @property
    def sources(self) -> tuple[StoredTensor, ...]:
        return (self.source,)

    def read(self, first_row: int, rows: int) -> Bytes:
        if isinstance(self.indices, range):
            wanted = np.array(self.indices[first_row:][:rows])
        else:
            wanted = np.frombuffer(self.indices, np.int32)[first_row:][:rows]
        data = np.empty((rows, self.source.nbytes // self.source.shape[0]), np.uint8)
        # Rows that lie close together are read at once, with the few between them.
        by_position = np.argsort(wanted)
        widest_gap = max(2, _SKIPPED_BYTES // data.shape[1])
        gaps = np.flatnonzero(np.diff(wanted[by_position]) > widest_gap)
        for run in np.split(by_position, gaps + 1):
            first, last = int(wanted[run[0]]), int(wanted[run[-1]])
            data[run] = self.source.read(first, last - first + 1)[wanted[run] - first]
        return data


# Each thread keeps the matrix that it last transposed rows of. So the threads that pack a matrix
# share one copy, which is freed when they move on to the next matrix or end.
_last_read = threading.local()


@dataclass(frozen=True)
class _Transposed:
    source: StoredTensor
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False, repr=False)
    _kept: weakref.WeakValueDictionary[str, Bytes] = field(
        default_factory=weakref.WeakValueDictionary, compare=False, repr=False
    )

    @property
    def sources(self) -> tuple[StoredTensor, ...]:
        return (self.source,)

    def read(self, first_row: int, rows: int) -> Bytes:
        source = self.source
        with self._lock:
            whole = self._kept.get("whole")
            if whole is None:
                whole = source.read()
                if source.type not in FLOAT_LAYOUTS:
                    whole = dequantize(whole, source.type, source.where).view(np.uint8)
                self._kept["whole"] = whole
        _last_read.matrix = whole
        items = whole.view(f"u{whole.shape[1] // source.shape[1]}")
        return items[:, first_row : first_row + rows].T.copy().view(np.uint8)


def in_files(tensors: Iterable[StoredTensor]) -> Iterator[StoredTensor]:
    """Yields the tensors, with each view replaced by the tensors that it is computed from."""
    for tensor in set(tensors):
        yield from in_files(tensor.view.sources) if tensor.view else [tensor]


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
    return sorted(set(in_files(tensors)), key=lambda each: (each.name, each.offset, each.shape))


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
