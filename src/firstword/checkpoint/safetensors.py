"""Finds the tensors in a model's safetensors files, whether it has one file or shards."""

import json
import logging
import os
import re
from pathlib import Path, PurePosixPath

from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor, by_name, require_size
from firstword.errors import ModelError
from firstword.files import read_model_json, refuse_placeholder

log = logging.getLogger("firstword")

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000


def has_safetensors(source: Source) -> bool:
    """Whether a model's own weights are there, as opposed to an adapter's or an optimizer's."""
    names = source.filenames()
    return _SINGLE in names or (_INDEX in names and any(n.endswith(".safetensors") for n in names))


def has_output_layer(source: Source) -> bool:
    """Says whether lm_head is stored. If there is an index, no shard is downloaded."""
    names = source.optional_json(_INDEX).get("weight_map")
    if not isinstance(names, dict) or _SINGLE in source.filenames():
        names = read_safetensors(source)
    return "lm_head.weight" in names


def read_safetensors(source: Source) -> dict[str, StoredTensor]:
    """Reads model.safetensors, or else the shards that the index names, and no other file."""
    names = source.filenames()
    if _SINGLE not in names and _INDEX in names:
        return _read_shards(source)
    if _INDEX in names and any(map(_is_shard, names)):
        log.warning(
            "%s has both %s and shards. As in transformers, the single file is used. "
            "Remove it if the shards are newer.",
            *(source.name, _SINGLE),
        )
    remedy = "Pickled .bin weights are not read: save the model as safetensors."
    if any(name.startswith("consolidated") for name in names):
        remedy = "Consolidated weights are not read: give the transformers version or a GGUF file."
    if any(map(_is_shard, names)):
        remedy = f"Its shards need {_INDEX}: download that too."
    return by_name(read_header(source.get(_SINGLE, remedy)))


def _is_shard(filename: str) -> bool:
    return bool(re.fullmatch(r"model[^/]*-\d+-of-\d+\.safetensors", filename))


def _read_shards(source: Source) -> dict[str, StoredTensor]:
    index = source.get(_INDEX)
    shard_of = read_model_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(n, str) for n in shard_of.values()):
        raise ModelError(f"{index} has no valid weight_map.")
    shards = sorted(set(shard_of.values()))
    for name in shards:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ModelError(f"{index} names a shard outside the model's folder: {name!r}.")
    paths = {name: source.get(name, "Download every shard.") for name in shards}
    tensors = [tensor for path in paths.values() for tensor in read_header(path)]
    # A tool that replaces a tensor may leave the old copy in another shard, so the index decides.
    indexed = {t.name: t for t in tensors if t.path == paths.get(shard_of.get(t.name, ""))}
    return by_name(tensor for tensor in tensors if indexed.get(tensor.name, tensor) is tensor)


def read_header(path: Path) -> list[StoredTensor]:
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
