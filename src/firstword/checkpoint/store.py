"""Packed weights on disk. It is only a cache: a stale or damaged entry is made again.

An entry is its data, a JSON description, and the description's length in eight bytes. The data
comes first so that it can be mapped in huge pages.
"""

import fcntl
import hashlib
import json
import logging
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from firstword.files import replacing
from firstword.hardware import available_bytes, reserve
from firstword.ops.interface import Bytes

log = logging.getLogger("firstword")

# Raise it whenever a layout, a quantizer or the calibration changes.
FORMAT = 1
_SUFFIX = ".packed"


@dataclass(frozen=True)
class Entry:
    path: Path
    model: str
    kind: str
    nbytes: int


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _description(file: BinaryIO) -> dict[str, Any]:
    """Empty if it is damaged."""
    with suppress(OSError, ValueError, TypeError):
        end = file.seek(-8, os.SEEK_END)
        length = int.from_bytes(file.read(8), "little")
        if length <= min(end, 1 << 16):
            file.seek(end - length)
            return dict(json.loads(file.read(length)))
    return {}


class Store:
    def __init__(self, cache_folder: Path) -> None:
        self.folder = cache_folder / "packed"
        self.all_kept = True

    def fetch(
        self,
        label: tuple[str, str],
        key: object,
        stamp: object,
        size: int,
        fill: Callable[[Bytes], None],
    ) -> Bytes:
        """The entry for `key`, made by `fill` unless it was made with the same `stamp`.

        `label` is the model and the kind that `entries` will show.
        """
        path, stamp = self.folder / (_digest(key) + _SUFFIX), _digest((FORMAT, stamp))
        if (data := _mapped(path, stamp, size)) is not None:
            return data
        with _sole_writer(path) as waited:
            if waited and (data := _mapped(path, stamp, size)) is not None:
                return data
            # A model that only several hosts can hold is packed straight into its file.
            data = reserve(size) if size < available_bytes() * 0.8 else None
            if data is not None:
                fill(data)
            try:
                with replacing(path) as file:
                    about = {"model": label[0], "kind": label[1], "stamp": stamp}
                    about["sum"] = _write(file, data, size, fill)
                    length = file.write(json.dumps(about).encode())
                    file.write(length.to_bytes(8, "little"))
            except OSError as cause:
                self.all_kept = False
                log.warning(
                    "Cannot keep packed weights in %s (%s), so every start packs them again. "
                    "--cache-dir chooses another folder.",
                    *(self.folder, cause.strerror),
                )
            # Unread, so that the two copies are never resident together.
            if (shared := _mapped(path, stamp, size, verify=False)) is not None:
                return shared
        if data is None:
            fill(data := reserve(size))
        return data

    def entries(self) -> list[Entry]:
        found = []
        for path in sorted(self.folder.glob(f"*{_SUFFIX}*")):
            if path.suffix in (_SUFFIX, ".part"):
                with suppress(OSError), path.open("rb") as file:
                    about = _description(file)
                    model, kind = about.get("model", "?"), about.get("kind", "incomplete")
                    found.append(Entry(path, str(model), str(kind), path.stat().st_size))
        return sorted(found, key=lambda entry: (entry.model, entry.kind))


def _write(file: BinaryIO, data: Bytes | None, size: int, fill: Callable[[Bytes], None]) -> str:
    if data is not None:
        file.write(data.data)
        return _checksum(data)
    # Real zeros: on a full disk, writing to a mapped hole would kill the process.
    file.writelines(bytes(min(1 << 20, size - start)) for start in range(0, size, 1 << 20))
    file.flush()
    fill(data := np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8))
    return _checksum(data)


def _checksum(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data.data)


def _mapped(path: Path, stamp: str, size: int, verify: bool = True) -> Bytes | None:
    """Checking the sum also brings in the pages, which the first step would otherwise wait for."""
    try:
        with path.open("rb") as file:
            about = _description(file)
            if about.get("stamp") != stamp:
                return None
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    if sys.platform == "linux":
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8)
    if not verify or _checksum(data) == about.get("sum"):
        return data
    log.warning("%s is damaged, so it is made again.", path)
    return None


@contextmanager
def _sole_writer(path: Path) -> Iterator[bool]:
    """Yields whether another process had to be waited for. Without a lock, both would write."""
    waited = False
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(path.with_suffix(".lock").open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process that is packing this model.")
                fcntl.flock(lock, fcntl.LOCK_EX)
                waited = True
            for leftover in path.parent.glob(f"{path.name}.*.part"):
                leftover.unlink()
        yield waited
