"""Named tensors in safetensors files, read a few rows at a time."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from firstword.checkpoint.source import Source
from firstword.errors import ModelError
from firstword.files import read_model_json, refuse_placeholder
from firstword.ops.interface import Bytes

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    nbytes: int
    type: str
    shape: tuple[int, ...]

    def read(self, first_row: int = 0, rows: int | None = None) -> Bytes:
        """[rows, bytes]. Reading rather than mapping keeps the file out of our resident memory."""
        row_bytes = self.nbytes // self.shape[0]
        data = np.empty((self.shape[0] if rows is None else rows, row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first_row * row_bytes)
                complete = file.readinto(data.data.cast("B")) == data.nbytes
        except OSError as cause:
            raise ModelError(f"Cannot read {self.path}: {cause.strerror}.") from None
        if not complete:
            raise ModelError(f"{self.path} was cut short while we read it. Download it again.")
        return data


def identify(tensors: Iterable[StoredTensor]) -> str:
    """Tells revisions and fine-tunes apart by a row of every tensor, wherever the files lie.

    Batch results record it: changing it would stop older ones from resuming.
    """
    digest = hashlib.sha256()
    for tensor in sorted(set(tensors), key=lambda tensor: tensor.name):
        digest.update(f"{tensor.name} {tensor.type} {tensor.shape}".encode())
        digest.update(tensor.read(0, None if len(tensor.shape) == 1 else 1).data)
    return digest.hexdigest()[:12]


def read_safetensors(source: Source) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(source):
        for tensor in _read_header(path):
            if tensor.name in tensors:
                raise ModelError(
                    f"{tensor.name} is in both {tensors[tensor.name].path.name} and {path.name}. "
                    "Download the model again."
                )
            tensors[tensor.name] = tensor
    return tensors


def _shards(source: Source) -> list[Path]:
    single = source.find(_SINGLE)
    index = None if single else source.find(_INDEX)
    if index is None:
        remedy = "Pickled .bin weights are not read: save the model as safetensors."
        return [single or source.get(_SINGLE, remedy)]
    files = read_model_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ModelError(f"{index} has no valid weight_map.")
    names = sorted(set(files.values()))
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ModelError(f"{index} names a shard outside the model's folder: {name!r}.")
    return [source.get(name, "Download every shard.") for name in names]


def _read_header(path: Path) -> list[StoredTensor]:
    """The library checks the header, but we read the data: its slices load whole tensors."""
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.read(64)
            refuse_placeholder(path, start)
            length = int.from_bytes(start[:8], "little")
            if size > 8 and (length > _MAX_HEADER_BYTES or start[8:9] != b"{"):
                raise ModelError(f"{path} is not a safetensors file. Download it again.")
            file.seek(8)
            text = file.read(min(length, size))
        _require_size(path, size, 8 + max(length, 2))
        header = json.loads(text)
        header.pop("__metadata__", None)
        end = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        _require_size(path, size, 8 + length + end)
        safe_open(path, "np", backend="pread")
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror or cause}.") from None
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError) as cause:
        raise ModelError(f"{path} has a damaged header ({cause}). Download it again.") from None
    return [
        StoredTensor(
            name,
            path,
            offset=8 + length + entry["data_offsets"][0],
            nbytes=entry["data_offsets"][1] - entry["data_offsets"][0],
            type=entry["dtype"].lower(),
            shape=tuple(entry["shape"]),
        )
        for name, entry in header.items()
    ]


def _require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise ModelError(
            f"{path} is cut short: it has {size:,} bytes and needs {needed:,}. Download it again."
        )
