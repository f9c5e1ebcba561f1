"""Finds the tensors in a model's safetensors files, whether it has one file or shards."""

import json
import os
from pathlib import Path, PurePosixPath

from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor, by_name, require_size
from firstword.errors import ModelError
from firstword.files import read_model_json, refuse_placeholder

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000


def read_safetensors(source: Source) -> dict[str, StoredTensor]:
    return by_name(tensor for path in _shards(source) for tensor in _read_header(path))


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
    """Lists the tensors of one file with their byte offsets.

    The safetensors library only validates the header. We read the data ourselves, because the
    library loads a whole tensor to give a slice of it.
    """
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
        require_size(path, size, 8 + max(length, 2))
        header = json.loads(text)
        header.pop("__metadata__", None)
        end = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        require_size(path, size, 8 + length + end)
        safe_open(path, "np", backend="pread")
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror or cause}.") from None
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as cause:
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
